//! The rows of `bwd_columns()` and `bwd_devices()`.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, BooleanArray, RecordBatch, StringArray, UInt32Array, UInt64Array};
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;

use super::Settings;
use crate::device::{self, Device, Kind};
use crate::table::{Snapshot, settle_all};

fn schema(fields: &[(&str, DataType)]) -> SchemaRef {
    Arc::new(Schema::new(
        fields.iter().map(|(name, data_type)| Field::new(*name, data_type.clone(), true)).collect::<Vec<_>>(),
    ))
}

/// One column of a report.
fn column<A: FromIterator<Option<V>> + datafusion::arrow::array::Array + 'static, T, V>(
    rows: &[T],
    value: impl Fn(&T) -> Option<V>,
) -> ArrayRef {
    Arc::new(rows.iter().map(value).collect::<A>())
}

pub(crate) fn columns_schema() -> SchemaRef {
    use DataType::{UInt32, UInt64, Utf8};
    schema(&[
        ("table_name", Utf8),
        ("column_name", Utf8),
        ("data_type", Utf8),
        ("rows", UInt64),
        ("segments", UInt64),
        ("width", UInt32),
        ("device_bits", UInt32),
        ("device_bytes", UInt64),
        ("host_bytes", UInt64),
        ("reason", Utf8),
    ])
}

pub(super) fn describe_columns(table: &str, snapshot: &Snapshot) -> Result<RecordBatch> {
    let replicas: Vec<_> = snapshot.segments.iter().flat_map(|segment| segment.replicas()).collect();
    let held = |index: usize| replicas.iter().map(move |replica| &replica.columns[index]);
    let rows: Vec<_> = snapshot.columns.iter().zip(snapshot.format.schema.fields()).enumerate().collect();
    let columns = vec![
        column::<StringArray, _, _>(&rows, |_| Some(table)),
        column::<StringArray, _, _>(&rows, |(_, (_, field))| Some(field.name().clone())),
        column::<StringArray, _, _>(&rows, |(_, (_, field))| Some(field.data_type().to_string())),
        column::<UInt64Array, _, _>(&rows, |_| Some(snapshot.rows as u64)),
        column::<UInt64Array, _, _>(&rows, |_| Some(snapshot.segments.len() as u64)),
        column::<UInt32Array, _, _>(&rows, |(_, (summary, _))| summary.domain.is_ok().then_some(summary.width)),
        column::<UInt32Array, _, _>(&rows, |&(index, (summary, _))| {
            summary
                .domain
                .is_ok()
                .then(|| held(index).map(|column| column.granted.min(summary.width)).max().unwrap_or(0))
        }),
        column::<UInt64Array, _, _>(&rows, |&(index, _)| Some(held(index).map(|column| column.bytes).sum::<u64>())),
        column::<UInt64Array, _, _>(&rows, |(_, (summary, _))| Some(summary.host_bytes as u64)),
        column::<StringArray, _, _>(&rows, |&(index, (summary, _))| {
            let place = if snapshot.format.loaded[index] { "kept as Arrow" } else { "read from Parquet when needed" };
            summary.domain.err().map(|why| format!("{why}; {place}"))
        }),
    ];
    Ok(RecordBatch::try_new(columns_schema(), columns)?)
}

pub(crate) fn devices_schema() -> SchemaRef {
    use DataType::{Boolean, UInt64, Utf8};
    schema(&[
        ("name", Utf8),
        ("platform", Utf8),
        ("kind", Utf8),
        ("in_use", Boolean),
        ("state", Utf8),
        ("memory_bytes", UInt64),
        ("budget_bytes", UInt64),
        ("used_bytes", UInt64),
        ("faults", UInt64),
        ("last_fault", Utf8),
    ])
}

pub(crate) async fn describe_devices(config: &ConfigOptions) -> Result<RecordBatch> {
    let devices = &device::discover().await.devices;
    let chosen = device::matching(&Settings::default().in_session(config).devices).await.unwrap_or_default();
    settle_all().await;
    let state = |device: &Device| match device.health.lost() {
        Some(why) => format!("failed: {why}"),
        None => if device.is_started() { "ready" } else { "not started" }.into(),
    };
    let kind = |device: &Device| match device.info.kind {
        Kind::Gpu => "GPU",
        Kind::IntegratedGpu => "integrated GPU",
        Kind::Cpu => "CPU",
    };
    let columns = vec![
        column::<StringArray, _, _>(devices, |device| Some(device.info.name.clone())),
        column::<StringArray, _, _>(devices, |device| Some(device.info.platform.clone())),
        column::<StringArray, _, _>(devices, |device| Some(kind(device))),
        column::<BooleanArray, _, _>(devices, |device| {
            Some(device.health.lost().is_none() && chosen.iter().any(|other| other.index == device.index))
        }),
        column::<StringArray, _, _>(devices, |device| Some(state(device))),
        column::<UInt64Array, _, _>(devices, |device| Some(device.info.memory)),
        column::<UInt64Array, _, _>(devices, |device| Some(device.budget())),
        column::<UInt64Array, _, _>(devices, |device| Some(device.memory.used_bytes())),
        column::<UInt64Array, _, _>(devices, |device| Some(device.health.faults().0)),
        column::<StringArray, _, _>(devices, |device| device.health.faults().1),
    ];
    Ok(RecordBatch::try_new(devices_schema(), columns)?)
}

/// Where this process has no GPU: the likely cause, and what to do about it.
pub async fn missing_gpu_advice() -> Option<&'static str> {
    device::discover().await.advice.as_deref()
}
