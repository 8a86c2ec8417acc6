//! One trip to a device: upload a program, run the kernels, read the results.
//!
//! Everything but the planes lies in the lane's scratch buffer:
//!
//! ```text
//! program | header | directory | masks | table | bitmaps | records | gathered words
//! ```

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use super::codegen::Constant;
use super::driver::{Argument, Kernel};
use super::jobs::Series;
use super::memory::{Allocation, HostBuffer};
use super::outcome::{HEADER_WORDS, Legend, SpanOutcome};
use super::runtime::Lane;
use super::upload::{Field, Span, Upload, Written};
use super::{AggregateKernel, Device, DeviceError, Outcome, Replica, Result};
use crate::program::{ColumnFacts, Step};

/// The most rows in a launch. It keeps counts within 32 bits, and kernels short.
pub(crate) const LAUNCH_ROWS: usize = 1 << 30;
/// Columns past this many gathered words are fetched on the host.
const MAX_GATHERED_WORDS: usize = 64;

const LIST_UNDECIDED: u32 = 1;
const LIST_SURE: u32 = 2;
const KEEP_MASK: u32 = 4;

/// A run of one segment's rows that starts on a line.
pub(crate) struct DeviceSpan<'a> {
    pub replica: Arc<Replica>,
    pub facts: &'a [ColumnFacts],
    pub rows: Range<usize>,
    pub steps: &'a [Step],
    /// An aggregation's conditions; `None` where no row meets one.
    pub conditions: &'a [Option<Vec<Step>>],
}

/// What to do with the rows that match for sure. The undecided ones are always reported.
#[derive(Clone, Copy)]
pub(crate) enum Goal<'a> {
    Count(&'a Series),
    /// Report them, with the approximations of these columns.
    Report(&'a [usize]),
    Aggregate {
        kernel: &'a Arc<AggregateKernel>,
        wait_for_build: bool,
    },
    Mark(Marking),
}

/// Sets bit `offset + rank * scale`, modulo 2^64, of a bitmap for each row's rank in a column.
#[derive(Clone, Copy)]
pub(crate) struct Marking {
    pub column: usize,
    pub scale: u64,
    pub offset: u64,
    /// The bitmap's size. Every matching row's bit lies within it.
    pub words: usize,
}

/// The kernel that makes a table out of the filter's masks.
enum Filling {
    Totals { kernel: Arc<AggregateKernel>, built: Option<Arc<Kernel>>, constants: Vec<u64> },
    Bitmap { words: usize },
}

impl Filling {
    fn table_words(&self) -> usize {
        match self {
            Self::Totals { kernel, .. } => kernel.table_words,
            Self::Bitmap { words } => *words,
        }
    }
}

/// Consecutive spans in one slab.
struct Run {
    slab: Arc<Allocation>,
    spans: usize,
    tiles: usize,
}

struct Launch {
    device: &'static Device,
    upload: Written,
    header_at: usize,
    tiles: usize,
    /// The span lists: the filter's, then one for each condition.
    spans_at: Vec<u32>,
    runs: Vec<Run>,
    legend: Legend,
    filling: Option<Filling>,
}

impl Device {
    /// Evaluates the spans' steps on their replicas, which are this device's.
    pub async fn approximate(&'static self, spans: &[DeviceSpan<'_>], goal: Goal<'_>) -> Result<Outcome> {
        let runtime = self.runtime().await?;
        let mut launch = Launch::new(self, runtime.shape.tile_rows(), spans, goal)?;
        if let (Goal::Aggregate { kernel, wait_for_build }, Some(Filling::Totals { built, .. })) =
            (goal, &mut launch.filling)
        {
            *built = Some(self.aggregate_kernel(runtime, kernel, wait_for_build).await?);
        }
        let series = if let Goal::Count(series) = goal { Some(series) } else { None };
        self.submit_in(series, move |lane| {
            // After an error, kernels may still be reading slabs that lie in host memory.
            let _slabs: Vec<_> = launch.runs.iter().map(|run| Arc::clone(&run.slab)).collect();
            launch.run(lane).inspect_err(|_| drop(lane.queue.finish()))
        })
        .await
    }
}

/// The column of each word to gather, and its place in that column.
fn words_to_gather(spans: &[DeviceSpan], columns: &[usize]) -> Vec<(usize, u32)> {
    let mut words = Vec::new();
    // A column that came twice would be read back as its own high word.
    for &column in BTreeSet::from_iter(columns) {
        let planes =
            spans.iter().map(|span| span.replica.columns[column].approximation.code_planes()).max().unwrap_or(0);
        if words.len() < MAX_GATHERED_WORDS {
            words.extend((0..planes.div_ceil(32)).map(|word| (column, word)));
        }
    }
    words
}

impl Launch {
    fn new(device: &'static Device, tile_rows: usize, spans: &[DeviceSpan], goal: Goal) -> Result<Self> {
        let (reported, kernel, marking) = match goal {
            Goal::Count(_) => (None, None, None),
            Goal::Report(columns) => (Some(columns), None, None),
            Goal::Aggregate { kernel, .. } => (None, Some(kernel), None),
            Goal::Mark(marking) => (None, None, Some(marking)),
        };
        let gathered = words_to_gather(spans, reported.unwrap_or_default());
        let is_whole = |column: usize| spans.iter().all(|span| span.replica.columns[column].approximation.is_whole());
        if kernel.is_some_and(|kernel| !kernel.program.approximate && !kernel.program.columns().all(is_whole)) {
            return Err(DeviceError::Declined("a key or measure has residual bits".into()));
        }
        let is_narrow = |column: usize| spans.iter().all(|span| span.facts[column].ranks.width() <= 32);
        if marking.is_some_and(|Marking { column, .. }| !is_whole(column) || !is_narrow(column)) {
            return Err(DeviceError::Declined("the key has residual bits, or more than 32".into()));
        }
        // A list is worth more to the host where it brings whole values along.
        let lists_values = !gathered.is_empty() && reported.iter().copied().flatten().all(|&column| is_whole(column));
        let mut legend = Legend {
            spans: Vec::with_capacity(spans.len()),
            tile_rows,
            dense_rows: tile_rows / if lists_values { 12 } else { 32 },
            lists_sure: reported.is_some(),
            lists_undecided: false,
            gathered: gathered.iter().map(|&(column, _)| column).collect(),
        };

        let mut upload = Upload::new(spans);
        let mut lists =
            vec![Vec::with_capacity(spans.len() + 1); 1 + kernel.map_or(0, |kernel| kernel.program.conditions.len())];
        let (mut tiles, mut runs) = (0, Vec::<Run>::new());
        for span in spans {
            let computed = kernel.iter().flat_map(|kernel| kernel.program.columns()).map(|column| (column, 1, 0));
            let marked = marking.map(|Marking { column, scale, offset, .. }| (column, scale, offset));
            let ranks = computed.chain(marked).map(|(column, scale, offset)| {
                Field::leading(&span.replica, column, 64, span.facts[column].on_codes(scale, offset))
            });
            let fields: Vec<_> =
                gathered.iter().map(|&(column, word)| Field::word(&span.replica, column, word)).chain(ranks).collect();
            let filter = upload.steps(span, Some(span.steps));
            let entry = Span {
                first_tile: tiles as u32,
                first_row: span.rows.start as u32,
                end_row: span.rows.end as u32,
                stride: span.replica.stride,
                steps_at: filter.at,
                step_count: filter.count,
                fields_at: upload.push(&fields),
                unused: 0,
            };
            lists[0].push(entry);
            for (list, steps) in lists[1..].iter_mut().zip(span.conditions) {
                let condition = upload.steps(span, steps.as_deref());
                if !condition.exact {
                    return Err(DeviceError::Declined("a condition inside an aggregate needs residual bits".into()));
                }
                list.push(Span { steps_at: condition.at, step_count: condition.count, ..entry });
            }
            legend.lists_undecided |= !filter.exact;
            let planes = legend
                .gathered
                .iter()
                .map(|&column| span.replica.columns[column].approximation.code_planes())
                .collect();
            legend.spans.push(SpanOutcome { first_tile: tiles, rows: span.rows.clone(), ties: filter.ties, planes });
            let span_tiles = span.rows.len().div_ceil(tile_rows);
            tiles += span_tiles;
            match runs.last_mut().filter(|run| Arc::ptr_eq(&run.slab, &span.replica.slab)) {
                Some(run) => (run.spans, run.tiles) = (run.spans + 1, run.tiles + span_tiles),
                None => runs.push(Run { slab: Arc::clone(&span.replica.slab), spans: 1, tiles: span_tiles }),
            }
        }
        let end = Span { first_tile: tiles as u32, ..Span::default() };
        let spans_at = lists.into_iter().map(|list| upload.push(&[list, vec![end]].concat())).collect();
        let totals = kernel.map(|kernel| {
            let constants = kernel.constants.iter().map(|constant| match constant {
                Constant::Word(word) => *word,
                Constant::Table(table) => upload.table(table).into(),
                Constant::Keys(keys) => upload.keys(keys, None, true).into(),
            });
            Filling::Totals { kernel: Arc::clone(kernel), built: None, constants: constants.collect() }
        });
        let filling = totals.or(marking.map(|Marking { words, .. }| Filling::Bitmap { words }));
        let header_at = upload.push(&[0u32; HEADER_WORDS]) as usize;
        Ok(Self { device, upload: upload.finish(), header_at, tiles, spans_at, runs, legend, filling })
    }

    fn run(mut self, lane: &mut Lane) -> Result<Outcome> {
        let started = Instant::now();
        let (scratch, kernels) = (lane.scratch()?, &lane.runtime.kernels);
        let regions = Regions::new(&self, scratch.buffer.words)?;
        for (at, words) in self.upload.pieces.drain(..) {
            lane.queue.write_later(&scratch.buffer, at, words)?;
        }

        let approximate = if self.upload.has_value_tests { &kernels.approximate_values } else { &kernels.approximate };
        let listing =
            u32::from(self.legend.lists_sure) * LIST_SURE + u32::from(self.legend.lists_undecided) * LIST_UNDECIDED;
        let keep = if self.filling.is_some() { KEEP_MASK } else { 0 };
        for list in 0..self.spans_at.len() {
            let flags = keep | if list == 0 { listing } else { 0 };
            let Regions { records_at, record_room, bitmaps_at, bitmap_room, .. } = regions;
            let masks_at = regions.masks_at + list * regions.mask_words;
            let words = [
                flags as usize,
                self.header_at,
                // A condition matters only where the filter holds.
                if list == 0 { 0 } else { regions.masks_at },
                masks_at,
                self.legend.dense_rows,
                records_at,
                record_room,
                bitmaps_at,
                bitmap_room,
            ];
            self.enqueue(lane, &scratch, approximate, list, None, &words, &[])?;
        }
        if let Some(filling) = &self.filling {
            lane.queue.zero(&scratch.buffer, regions.table_at, filling.table_words())?;
        }
        if let Some(Filling::Totals { kernel, built: Some(built), constants }) = &self.filling {
            let words = [regions.masks_at, regions.mask_words, regions.table_at, kernel.entries, kernel.copies];
            let local_bytes = (kernel.table_words * kernel.copies * 4).max(8);
            self.enqueue(lane, &scratch, built, 0, Some(local_bytes), &words, constants)?;
        } else if let Some(Filling::Bitmap { .. }) = self.filling {
            self.enqueue(lane, &scratch, &kernels.mark, 0, None, &[regions.masks_at, regions.table_at], &[])?;
        }

        let read = |at: usize, words: usize| -> Result<HostBuffer> {
            let mut buffer = self.device.host_buffer(&lane.runtime.driver, words);
            lane.queue.read(&scratch.buffer, at, &mut buffer).map(|()| buffer)
        };
        let directory = read(self.header_at, HEADER_WORDS + if listing == 0 { 0 } else { 2 * self.tiles })?;
        let (record_count, bitmap_words) = (directory[1] as usize, directory[2] as usize);
        if record_count > regions.record_room || bitmap_words > regions.bitmap_room {
            return Err(DeviceError::TooLarge(
                record_count.div_ceil(regions.record_room).max(bitmap_words.div_ceil(regions.bitmap_room)),
            ));
        }
        let device_time = started.elapsed();
        let fields = self.legend.gathered.len();
        if fields > 0 && record_count > 0 {
            let words = [self.header_at, self.legend.dense_rows, regions.records_at, record_count, fields];
            self.enqueue(lane, &scratch, &kernels.gather, 0, None, &words, &[])?;
        }
        let records = read(regions.records_at, record_count * (1 + fields))?;
        let bitmaps = read(regions.bitmaps_at, bitmap_words)?;
        let table = self
            .filling
            .map(|filling| read(regions.table_at, filling.table_words()).map(HostBuffer::shared))
            .transpose()?;
        let words = self.header_at
            + directory.len()
            + records.len()
            + bitmaps.len()
            + table.as_ref().map_or(0, |table| table.len());
        let copy_time = started.elapsed() - device_time;
        Ok(Outcome {
            device: self.device.index,
            legend: self.legend,
            directory,
            records,
            bitmaps,
            table,
            bytes_copied: words * 4,
            device_time,
            copy_time,
        })
    }

    /// Launches `kernel` once for each run. All kernels take the planes,
    /// the scratch buffer twice, any local memory, the spans, and then `words` and `constants`.
    #[expect(clippy::too_many_arguments)]
    fn enqueue(
        &self,
        lane: &Lane,
        scratch: &Allocation,
        kernel: &Kernel,
        list: usize,
        local_bytes: Option<usize>,
        words: &[usize],
        constants: &[u64],
    ) -> Result<()> {
        let shape = lane.runtime.shape;
        let mut spans_at = self.spans_at[list];
        for run in &self.runs {
            let mut arguments = [&run.slab.buffer, &scratch.buffer, &scratch.buffer].map(Argument::Buffer).to_vec();
            arguments.extend(local_bytes.map(Argument::LocalBytes));
            arguments.extend([spans_at, run.spans as u32].map(Argument::Word));
            arguments.extend(words.iter().map(|&word| Argument::Word(word as u32)));
            arguments.extend(constants.iter().copied().map(Argument::Wide));
            // Each work group of an aggregate clears and adds up a table, so there are fewer.
            let groups = if local_bytes.is_some() { shape.groups / 4 } else { shape.groups };
            // SAFETY: plane offsets come from the replicas in this slab, and cover whole lines of the
            // spans' rows. `Regions` has checked that every region lies in the scratch buffer, and the
            // kernel writes records and bitmaps only within the room that it is given, and marks within `Marking::words`.
            unsafe {
                lane.queue.launch(kernel, &arguments, run.tiles.div_ceil(run.tiles.div_ceil(groups)), shape.group_size)
            }?;
            spans_at += (run.spans * size_of::<Span>() / 4) as u32;
        }
        Ok(())
    }
}

/// Where a launch's regions lie in the scratch buffer, in words.
#[derive(Clone, Copy)]
struct Regions {
    masks_at: usize,
    /// The size of one mask.
    mask_words: usize,
    table_at: usize,
    bitmaps_at: usize,
    bitmap_room: usize,
    records_at: usize,
    /// In records, each with its gathered words.
    record_room: usize,
}

impl Regions {
    fn new(launch: &Launch, size: usize) -> Result<Self> {
        let tile_words = launch.legend.tile_rows / 32;
        let mask_words = launch.tiles * tile_words;
        let (masks, table_words) =
            launch.filling.as_ref().map_or((0, 0), |filling| (launch.spans_at.len(), filling.table_words()));
        let masks_at = (launch.header_at + HEADER_WORDS + 2 * launch.tiles).next_multiple_of(32);
        let table_at = masks_at + masks * mask_words;
        let bitmaps_at = (table_at + table_words).next_multiple_of(32);
        let record_words = 1 + launch.legend.gathered.len();
        let least = bitmaps_at + 2 * tile_words + record_words;
        if least > size {
            // Fewer rows shrink everything but the tables.
            let fixed = table_words + launch.upload.shared_words;
            let times = (least - fixed).checked_div(size.saturating_sub(fixed)).map(|times| times + 1);
            // Each launch uploads the shared tables again, so many small ones would cost more than the CPU.
            let too_many = |times: &usize| (times - 1) * launch.upload.shared_words > 2 * size;
            return Err(DeviceError::TooLarge(times.filter(|times| !too_many(times)).unwrap_or(usize::MAX)));
        }
        let bitmap_room = (((size - least) / 2).min(2 * mask_words) / tile_words + 2) * tile_words;
        let records_at = bitmaps_at + bitmap_room;
        Ok(Self {
            masks_at,
            mask_words,
            table_at,
            bitmaps_at,
            bitmap_room,
            records_at,
            record_room: (size - records_at) / record_words,
        })
    }
}
