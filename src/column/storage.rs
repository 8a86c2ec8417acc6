//! The memory that planes lie in.

use std::ops::Range;

use memmap2::MmapMut;

use super::Line;

const HUGE_PAGE: usize = 2 << 20;
/// From this size on, storage starts on a page, as a GPU that shares it needs.
const MAPPED_BYTES: usize = 256 << 10;

/// Zeroed lines. Large ones lie on huge pages, since refinement reads them at random.
pub(crate) enum Storage {
    Heap(Vec<Line>),
    Mapped(MmapMut, Range<usize>),
}

impl Storage {
    pub fn new(lines: usize) -> Self {
        let bytes = lines * size_of::<Line>();
        if bytes >= MAPPED_BYTES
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

    pub fn lines(&self) -> &[Line] {
        match self {
            Self::Heap(lines) => lines,
            Self::Mapped(map, bytes) => bytemuck::cast_slice(&map[bytes.clone()]),
        }
    }

    pub fn lines_mut(&mut self) -> &mut [Line] {
        match self {
            Self::Heap(lines) => lines,
            Self::Mapped(map, bytes) => bytemuck::cast_slice_mut(&mut map[bytes.clone()]),
        }
    }
}
