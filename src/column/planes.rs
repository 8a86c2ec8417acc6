//! Bit planes in memory.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use fearless_simd::dispatch;

use super::transpose::{Codes, LineCodes, encode_line};
use super::{SIMD, Storage};

/// Rows in a [`Line`].
pub(crate) const LINE_ROWS: usize = 512;

/// One bit for each of 512 rows, in row order: a cache line, and the unit of SIMD work.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C, align(64))]
pub(crate) struct Line(pub [u32; 16]);

impl Line {
    pub const WORDS: usize = LINE_ROWS / 32;
    pub const EMPTY: Self = Self([0; 16]);
    pub const FULL: Self = Self([u32::MAX; 16]);

    /// A line with its first `rows` bits set.
    pub fn first(rows: usize) -> Self {
        Self(std::array::from_fn(|word| super::low_bits(rows.saturating_sub(word * 32).min(32) as u32) as u32))
    }

    /// Clears all bits but those of `rows`.
    pub fn keep(&mut self, rows: Range<usize>) {
        let (before, through) = (Self::first(rows.start), Self::first(rows.end));
        self.0 = std::array::from_fn(|word| self.0[word] & through.0[word] & !before.0[word]);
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

/// Starts loading all of `items` into the cache, to be written.
#[inline(always)]
pub(super) fn prefetch_for_writing<T>(items: &[T]) {
    let lines = (0..items.len()).step_by(size_of::<Line>() / size_of::<T>());
    #[cfg(target_arch = "x86_64")]
    {
        use std::sync::LazyLock;
        static HAS_PREFETCHW: LazyLock<bool> =
            LazyLock::new(|| std::arch::x86_64::__cpuid(0x8000_0001).ecx & (1 << 8) != 0);
        if *HAS_PREFETCHW {
            // SAFETY: the processor has the instruction, which changes no memory, register or flag.
            return lines.for_each(|index| unsafe {
                std::arch::asm!("prefetchw [{0}]", in(reg) &items[index], options(nostack, readonly, preserves_flags));
            });
        }
    }
    lines.for_each(|index| prefetch(items, index));
}

/// The codes of one column of one segment. Plane 0 holds the most significant bit of every row.
pub(crate) struct Planes {
    storage: Arc<Storage>,
    first_line: usize,
    width: u32,
    stride: usize,
}

impl Planes {
    /// The size of one plane of this many rows, in 32-bit words.
    pub fn words_for(rows: usize) -> usize {
        Self::stride_for(rows) * Line::WORDS
    }

    /// Lines from the start of one plane to the next.
    pub fn stride_for(rows: usize) -> usize {
        let lines = rows.div_ceil(LINE_ROWS);
        // An odd number of line pairs keeps the planes in different cache sets, and aligned for GPUs.
        if lines < 256 { lines } else { (lines.div_ceil(2) | 1) * 2 }
    }

    /// The `width` planes of `rows` rows that start at line `first_line` of `storage`.
    pub fn new(storage: &Arc<Storage>, first_line: usize, rows: usize, width: u32) -> Self {
        Self { storage: Arc::clone(storage), first_line, width, stride: Self::stride_for(rows) }
    }

    pub fn first_line(&self) -> usize {
        self.first_line
    }

    pub fn width(&self) -> u32 {
        self.width
    }

    pub fn stride(&self) -> usize {
        self.stride
    }

    /// The given planes, [`Self::stride`] lines each.
    pub fn slice(&self, planes: Range<u32>) -> &[Line] {
        &self.storage.lines()[self.first_line..][planes.start as usize * self.stride..planes.end as usize * self.stride]
    }

    pub fn plane(&self, index: u32) -> &[Line] {
        self.slice(index..index + 1)
    }

    pub fn bytes(&self) -> usize {
        size_of_val(self.slice(0..self.width))
    }
}

/// Turns codes, given in row order, into planes.
pub(crate) struct PlanesWriter<'a> {
    planes: &'a mut [Line],
    stride: usize,
    width: usize,
    /// Those of the current line.
    codes: Box<LineCodes>,
    rows: usize,
}

impl<'a> PlanesWriter<'a> {
    /// `planes` has room for a whole number of planes of `rows` rows.
    pub fn new(planes: &'a mut [Line], rows: usize) -> Self {
        let stride = Planes::stride_for(rows);
        Self { width: planes.len() / stride.max(1), planes, stride, codes: bytemuck::zeroed_box(), rows: 0 }
    }

    /// Appends the code of each item. Bits above the width are dropped.
    #[inline(always)]
    pub fn extend<T: Copy>(&mut self, mut items: &[T], code: impl Fn(T) -> u64) {
        while !items.is_empty() {
            let filled = self.rows % LINE_ROWS;
            let (now, later) = items.split_at(items.len().min(LINE_ROWS - filled));
            match self.codes.of_width(self.width) {
                Codes::Narrow(narrow) => {
                    for (narrow, &item) in narrow[filled..].iter_mut().zip(now) {
                        *narrow = code(item) as u32;
                    }
                }
                Codes::Wide(wide) => {
                    for (wide, &item) in wide[filled..].iter_mut().zip(now) {
                        *wide = code(item);
                    }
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
        if !self.planes.is_empty() {
            let line = (self.rows - 1) / LINE_ROWS;
            dispatch!(*SIMD, simd => encode_line(simd, &mut self.codes, self.planes, self.stride, line));
        }
    }

    pub fn finish(mut self) {
        // Kernels decode the padding too, so it must hold a valid code.
        self.extend(&[0; LINE_ROWS][..self.rows.next_multiple_of(LINE_ROWS) - self.rows], |zero| zero);
    }
}
