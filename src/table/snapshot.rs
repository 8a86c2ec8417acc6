//! The rows of a table at one moment, and what is known about them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use datafusion::arrow::array::ArrayRef;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryPool, MemoryReservation};
use parking_lot::RwLock;

use crate::column::{Codec, Column, Encoding, Layout, Segment};
use crate::cpu::SegmentView;
use crate::device::{Device, Replica};
use crate::program::{ColumnFacts, Nulls, Predicate, RankSet};

fn next_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// How a table's columns are held.
pub(crate) struct Format {
    pub schema: SchemaRef,
    /// `None` for a column that is not decomposed.
    pub codecs: Vec<Option<Codec>>,
    /// False for a column that stays in its Parquet files.
    pub loaded: Vec<bool>,
    /// The columns that the user turned off.
    pub off: Vec<bool>,
    /// Where new segments are charged.
    pool: RwLock<Option<Arc<dyn MemoryPool>>>,
}

impl Format {
    pub fn new(schema: SchemaRef, off: Vec<bool>, loaded: Vec<bool>, pool: Option<&Arc<dyn MemoryPool>>) -> Arc<Self> {
        let codecs = schema
            .fields()
            .iter()
            .enumerate()
            .map(|(index, field)| Codec::new(field.data_type()).filter(|_| loaded[index] && !off[index]));
        Arc::new(Self { codecs: codecs.collect(), schema, loaded, off, pool: RwLock::new(pool.cloned()) })
    }

    pub fn pool(&self) -> Option<Arc<dyn MemoryPool>> {
        self.pool.read().clone()
    }

    /// Setting a session's memory limit gives it a new pool.
    pub fn follow_pool(&self, pool: &Arc<dyn MemoryPool>) {
        if self.pool().is_some_and(|own| !Arc::ptr_eq(&own, pool)) {
            *self.pool.write() = Some(Arc::clone(pool));
        }
    }

    pub fn loaded_columns(&self) -> Vec<usize> {
        (0..self.loaded.len()).filter(|&column| self.loaded[column]).collect()
    }
}

/// Consecutive rows of one version of a file.
#[derive(Clone)]
pub(crate) struct Origin {
    pub file: Arc<PartitionedFile>,
    pub first_row: usize,
    pub rows: usize,
    /// Those of the whole file.
    pub file_rows: usize,
}

/// A segment as part of a table.
pub(crate) struct StoredSegment {
    pub id: u64,
    pub data: Arc<Segment>,
    /// Where the rows came from, in order. Empty for a table in memory.
    pub origins: Vec<Origin>,
    pub(super) replicas: RwLock<Vec<Arc<Replica>>>,
    host_bytes: Vec<usize>,
    null_counts: Vec<usize>,
    _charge: Option<MemoryReservation>,
}

impl StoredSegment {
    /// Fails where the memory pool has no room for it.
    pub(super) fn new(data: Segment, origins: Vec<Origin>, format: &Format) -> Result<Self> {
        let host_bytes: Vec<_> = data.columns.iter().map(Column::host_bytes).collect();
        let charge = format.pool().map(|pool| MemoryConsumer::new("a segment of a decomposed table").register(&pool));
        charge.iter().try_for_each(|charge| charge.try_grow(host_bytes.iter().sum()))?;
        Ok(Self {
            id: next_id(),
            null_counts: data.columns.iter().map(Column::null_count).collect(),
            data: Arc::new(data),
            origins,
            replicas: RwLock::default(),
            host_bytes,
            _charge: charge,
        })
    }

    pub fn replica(&self, device: &Device) -> Option<Arc<Replica>> {
        self.replicas.read().iter().find(|replica| replica.device.index == device.index).cloned()
    }

    pub fn replicas(&self) -> Vec<Arc<Replica>> {
        self.replicas.read().clone()
    }
}

pub(crate) struct ColumnSummary {
    /// The encoding whose codes are the column's ranks, or why the column is not decomposed.
    pub domain: Result<Encoding, &'static str>,
    /// The most bits that its codes have in any segment.
    pub width: u32,
    pub null_count: usize,
    pub host_bytes: usize,
}

impl ColumnSummary {
    fn new(format: &Format, segments: &[Arc<StoredSegment>], column: usize) -> Self {
        let layout = Layout::of(format.schema.field(column).data_type());
        let spread = match layout {
            _ if format.off[column] => "turned off in the split",
            None => "its type does not decompose",
            Some(Layout::Text) => "too many distinct strings",
            Some(_) => "its values span more than 64 bits",
        };
        let mut summary = Self { domain: Err(spread), width: 0, null_count: 0, host_bytes: 0 };
        let (mut complete, mut domain) = (format.codecs[column].is_some(), None::<Encoding>);
        for segment in segments {
            summary.host_bytes += segment.host_bytes[column];
            summary.null_count += segment.null_counts[column];
            let Column::Coded(coded) = &segment.data.columns[column] else {
                complete = false;
                continue;
            };
            summary.width = summary.width.max(coded.planes.width());
            if complete && coded.null_count < segment.data.rows {
                domain = domain.unwrap_or(coded.encoding).union(coded.encoding);
                complete = domain.is_some();
            }
        }
        if complete {
            summary.domain = Ok(domain.unwrap_or(Encoding::constant(0)));
        }
        summary
    }
}

/// An immutable list of segments. A query holds one from planning to its end.
pub(crate) struct Snapshot {
    pub id: u64,
    pub format: Arc<Format>,
    pub segments: Vec<Arc<StoredSegment>>,
    pub rows: usize,
    pub columns: Vec<ColumnSummary>,
    /// For each segment, for each column.
    facts: Vec<ColumnFacts>,
}

impl Snapshot {
    pub fn new(format: Arc<Format>, segments: Vec<Arc<StoredSegment>>) -> Self {
        let columns: Vec<_> =
            (0..format.codecs.len()).map(|column| ColumnSummary::new(&format, &segments, column)).collect();
        let facts = segments.iter().flat_map(|segment| {
            segment.data.columns.iter().zip(&columns).map(|(column, summary)| match (column, &summary.domain) {
                (Column::Coded(coded), Ok(domain)) if coded.null_count < segment.data.rows => ColumnFacts {
                    ranks: coded.encoding.within(domain),
                    nulls: if coded.null_count > 0 { Nulls::Some } else { Nulls::None },
                },
                _ => ColumnFacts { ranks: Encoding::constant(0), nulls: Nulls::All },
            })
        });
        let (facts, rows) = (facts.collect(), segments.iter().map(|segment| segment.data.rows).sum());
        Self { id: next_id(), format, segments, rows, columns, facts }
    }

    pub fn facts(&self, segment: usize) -> &[ColumnFacts] {
        &self.facts[segment * self.columns.len()..][..self.columns.len()]
    }

    pub fn view(&self, segment: usize) -> SegmentView<'_> {
        SegmentView { data: &self.segments[segment].data, facts: self.facts(segment) }
    }

    /// The encoding of a column that the caller knows to be decomposed.
    pub fn domain(&self, column: usize) -> Encoding {
        self.columns[column].domain.unwrap_or(Encoding::constant(0))
    }

    /// The codec of a decomposed column. With [`Self::domain`], its codes are ranks.
    pub fn codec(&self, column: usize) -> Result<&Codec> {
        self.format.codecs[column].as_ref().ok_or_else(|| internal_datafusion_err!("column {column} is not decomposed"))
    }

    /// The values that these ranks of a decomposed column stand for; `None` gives NULL.
    pub fn values(&self, column: usize, ranks: &[Option<u64>]) -> Result<ArrayRef> {
        Ok(self.codec(column)?.values(&self.domain(column), ranks)?)
    }

    /// The rows whose rank in `column` lies in one of these closed ranges or, if `null`, is NULL.
    pub fn member(&self, column: usize, ranges: Vec<[u64; 2]>, null: bool) -> Predicate {
        Predicate::member(column, RankSet::new(ranges, self.domain(column).max_code, null))
    }
}
