//! Bit planes in memory.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use fearless_simd::dispatch;
use memmap2::MmapMut;

use super::SIMD;
use super::transpose::{LineCodes, encode_line};

/// Rows in a [`Line`].
pub(crate) const LINE_ROWS: usize = 512;

/// One bit for each of 512 rows, in row order: a cache line, and the unit of SIMD work.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C, align(64))]
pub(crate) struct Line(pub [u32; 16]);

impl Line {
    pub const EMPTY: Self = Self([0; 16]);
    pub const FULL: Self = Self([u32::MAX; 16]);

    /// A line with its first `rows` bits set.
    pub fn first(rows: usize) -> Self {
        Self(std::array::from_fn(|word| super::low_bits(rows.saturating_sub(word * 32).min(32) as u32) as u32))
    }

    #[inline(always)]
    pub fn words(&self) -> &[u64; 8] {
        bytemuck::cast_ref(self)
    }

    #[inline(always)]
    pub fn count(&self) -> usize {
        self.words().iter().map(|word| word.count_ones() as usize).sum()
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.words().iter().fold(0, |any, word| any | word) == 0
    }

    /// Calls `visit` with the position of each set bit, in order.
    #[inline(always)]
    pub fn for_each_row(&self, mut visit: impl FnMut(usize)) {
        for (index, &word) in self.words().iter().enumerate() {
            let mut rest = word;
            while rest != 0 {
                visit(index * 64 + rest.trailing_zeros() as usize);
                rest &= rest - 1;
            }
        }
    }
}

/// Starts loading `items[index]` into the cache. An index past the end does no harm.
#[inline(always)]
pub(crate) fn prefetch<T>(items: &[T], index: usize) {
    let address = items.as_ptr().wrapping_add(index);
    // SAFETY: a prefetch never faults and changes no memory, and SSE is part of x86-64.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(address.cast());
    }
    // SAFETY: a prefetch never faults and changes no memory, register or flag.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{0}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}

const HUGE_PAGE: usize = 2 << 20;

/// Zeroed lines. Large ones lie on huge pages, since refinement reads them at random.
enum Storage {
    Heap(Vec<Line>),
    Mapped(MmapMut, Range<usize>),
}

impl Storage {
    fn new(lines: usize) -> Self {
        let bytes = lines * size_of::<Line>();
        if bytes >= HUGE_PAGE
            && let Ok(map) = MmapMut::map_anon(bytes + HUGE_PAGE)
        {
            let start = map.as_ptr().align_offset(HUGE_PAGE);
            // Whole huge pages only, so that the tail wastes nothing. A refusal costs only speed.
            #[cfg(target_os = "linux")]
            let _ = map.advise_range(memmap2::Advice::HugePage, start, bytes / HUGE_PAGE * HUGE_PAGE);
            return Self::Mapped(map, start..start + bytes);
        }
        Self::Heap(bytemuck::zeroed_vec(lines))
    }

    fn lines(&self) -> &[Line] {
        match self {
            Self::Heap(lines) => lines,
            Self::Mapped(map, bytes) => bytemuck::cast_slice(&map[bytes.clone()]),
        }
    }

    fn lines_mut(&mut self) -> &mut [Line] {
        match self {
            Self::Heap(lines) => lines,
            Self::Mapped(map, bytes) => bytemuck::cast_slice_mut(&mut map[bytes.clone()]),
        }
    }
}

/// The codes of one column of one segment. Plane 0 holds the most significant bit of every row.
pub(crate) struct Planes {
    storage: Storage,
    width: u32,
    stride: usize,
}

impl Planes {
    /// Lines from the start of one plane to the next.
    pub fn stride_for(rows: usize) -> usize {
        let lines = rows.div_ceil(LINE_ROWS);
        // An odd number of line pairs keeps the planes in different cache sets, and aligned for GPUs.
        if lines < 256 { lines } else { (lines.div_ceil(2) | 1) * 2 }
    }

    fn zeroed(rows: usize, width: u32) -> Self {
        let stride = Self::stride_for(rows);
        Self { storage: Storage::new(stride * width as usize), width, stride }
    }

    /// One plane, from a bitmap in Arrow's bit order.
    pub fn from_bitmap(rows: usize, bitmap: &[u8]) -> Self {
        let mut plane = Self::zeroed(rows, 1);
        bytemuck::cast_slice_mut(plane.storage.lines_mut())[..bitmap.len()].copy_from_slice(bitmap);
        plane
    }

    pub fn width(&self) -> u32 {
        self.width
    }

    pub fn stride(&self) -> usize {
        self.stride
    }

    /// The given planes, [`Self::stride`] lines each.
    pub fn slice(&self, planes: Range<u32>) -> &[Line] {
        &self.storage.lines()[planes.start as usize * self.stride..planes.end as usize * self.stride]
    }

    pub fn plane(&self, index: u32) -> &[Line] {
        self.slice(index..index + 1)
    }

    pub fn bytes(&self) -> usize {
        size_of_val(self.storage.lines())
    }
}

/// Turns codes, given in row order, into [`Planes`].
pub(crate) struct PlanesWriter {
    planes: Planes,
    /// The low and the high halves of the codes of the current line.
    halves: Box<[LineCodes; 2]>,
    rows: usize,
}

impl PlanesWriter {
    pub fn new(rows: usize, width: u32) -> Self {
        Self { planes: Planes::zeroed(rows, width), halves: bytemuck::zeroed_box(), rows: 0 }
    }

    /// Appends the code of each item. Bits above the width are dropped.
    #[inline(always)]
    pub fn extend<T: Copy>(&mut self, mut items: &[T], code: impl Fn(T) -> u64) {
        while !items.is_empty() {
            let filled = self.rows % LINE_ROWS;
            let (now, later) = items.split_at(items.len().min(LINE_ROWS - filled));
            let [low, high] = &mut *self.halves;
            for (half, &item) in low.0[filled..].iter_mut().zip(now) {
                *half = code(item) as u32;
            }
            if self.planes.width > 32 {
                for (half, &item) in high.0[filled..].iter_mut().zip(now) {
                    *half = (code(item) >> 32) as u32;
                }
            }
            self.rows += now.len();
            if self.rows.is_multiple_of(LINE_ROWS) {
                self.flush();
            }
            items = later;
        }
    }

    fn flush(&mut self) {
        let (line, stride) = ((self.rows - 1) / LINE_ROWS, self.planes.stride);
        let high_planes = self.planes.width.saturating_sub(32) as usize;
        let (high, low) = self.planes.storage.lines_mut().split_at_mut(high_planes * stride);
        for (codes, planes) in self.halves.iter().zip([low, high]) {
            if !planes.is_empty() {
                dispatch!(*SIMD, simd => encode_line(simd, codes, planes, stride, line));
            }
        }
    }

    pub fn finish(mut self) -> Planes {
        let filled = self.rows % LINE_ROWS;
        if filled > 0 {
            // Kernels decode the padding too, so it must hold a valid code.
            self.halves.iter_mut().for_each(|codes| codes.0[filled..].fill(0));
            self.flush();
        }
        self.planes
    }
}
