//! What a plan asks of one worker. It names tables, files and versions, and holds no rows.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use bytes::Bytes;
use datafusion::arrow::array::{RecordBatch, StringArray};
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::Result;
use datafusion::object_store::ObjectMeta;

#[derive(Clone, Copy, Debug, PartialEq, prost::Enumeration)]
pub(super) enum Action {
    Nothing = 0,
    Scan = 1,
    /// The share's rows of `bwd_columns()`.
    Columns = 2,
    /// The worker's rows of `bwd_devices()`.
    Devices = 3,
    /// The table is still in use.
    Keep = 4,
    Release = 5,
}

#[derive(Clone, PartialEq, prost::Message)]
pub(super) struct Request {
    #[prost(enumeration = "Action", tag = "1")]
    pub action: i32,
    /// The worker's name among the coordinator's.
    #[prost(string, tag = "2")]
    pub worker: String,
    #[prost(string, tag = "3")]
    pub name: String,
    /// A logical plan that scans the source. Equal definitions are one table to a worker.
    #[prost(bytes = "bytes", tag = "4")]
    pub definition: Bytes,
    /// Tells apart the tables that have one definition, so that dropping one leaves its successor alone.
    #[prost(fixed64, tag = "5")]
    pub holder: u64,
    #[prost(string, tag = "6")]
    pub split: String,
    /// By path.
    #[prost(message, repeated, tag = "7")]
    pub files: Vec<FileVersion>,
    #[prost(uint64, repeated, tag = "8")]
    pub projection: Vec<u64>,
    /// Logical expressions.
    #[prost(bytes = "bytes", repeated, tag = "9")]
    pub filters: Vec<Bytes>,
    #[prost(uint64, optional, tag = "10")]
    pub limit: Option<u64>,
    /// A physical plan to run over the scan, which takes the place of its leaf.
    #[prost(bytes = "bytes", optional, tag = "11")]
    pub above: Option<Bytes>,
    /// Of the result.
    #[prost(message, optional, tag = "12")]
    pub schema: Option<datafusion_proto::protobuf::Schema>,
    #[prost(uint32, tag = "13")]
    pub partitions: u32,
    #[prost(fixed64, tag = "14")]
    pub coordinator: u64,
}

#[derive(Clone, PartialEq, prost::Message)]
pub(super) struct FileVersion {
    #[prost(string, tag = "1")]
    pub path: String,
    #[prost(uint64, tag = "2")]
    pub size: u64,
    /// In microseconds.
    #[prost(sfixed64, tag = "3")]
    pub modified: i64,
    /// A hash of what else tells versions apart.
    #[prost(fixed64, tag = "4")]
    pub tag: u64,
}

impl From<&ObjectMeta> for FileVersion {
    fn from(meta: &ObjectMeta) -> Self {
        let [tag, version] = [&meta.e_tag, &meta.version].map(|text| text.as_deref().map_or(0, stable_hash));
        Self {
            path: meta.location.to_string(),
            size: meta.size,
            modified: meta.last_modified.timestamp_micros(),
            tag: tag ^ version,
        }
    }
}

pub(super) fn random_id() -> u64 {
    RandomState::new().hash_one(())
}

/// The same in every process and release.
pub(super) fn stable_hash(text: &str) -> u64 {
    blake3::hash(text.as_bytes()).as_bytes()[..8].iter().fold(0, |hash, &byte| hash << 8 | u64::from(byte))
}

/// A report's columns, and then the worker that each row is about.
pub(crate) fn with_worker_column(schema: &Schema) -> SchemaRef {
    let worker = Arc::new(Field::new("worker", DataType::Utf8, true));
    Arc::new(Schema::new(schema.fields().iter().cloned().chain([worker]).collect::<Vec<_>>()))
}

pub(crate) fn with_worker(report: &RecordBatch, worker: Option<&str>) -> Result<RecordBatch> {
    let workers = Arc::new(StringArray::from(vec![worker; report.num_rows()]));
    Ok(RecordBatch::try_new(with_worker_column(&report.schema()), [report.columns(), &[workers]].concat())?)
}
