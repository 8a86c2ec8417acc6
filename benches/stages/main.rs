//! The stages on their own, through the library: decomposition, approximation, refinement, decoding.
//!
//! `BWD_BENCH_ROWS` sets the rows (default 2^26), and `BWD_BENCH_DEVICES` the devices (default `auto`).

mod plain_kernel;

use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use criterion::{BatchSize, Criterion, SamplingMode, Throughput};
use datafusion::arrow::array::{AsArray, Int32Array, RecordBatch};
use datafusion::arrow::datatypes::{Int32Type, Int64Type};
use datafusion::physical_plan::collect;
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_bwd::{BwdTable, Settings, Split};
use futures::{StreamExt, TryStreamExt};
use rand::prelude::*;
use rayon::prelude::*;
use tokio::runtime::Runtime;

const BATCH_ROWS: usize = 1 << 20;
/// A tenth of all 32-bit values.
const RANGE: i32 = 429_496_729;
const CLIENTS: u64 = 16;

fn random_batches(rows: usize) -> Vec<RecordBatch> {
    let batch = |seed: usize| {
        let mut values = vec![0i32; BATCH_ROWS];
        SmallRng::seed_from_u64(seed as u64).fill(&mut values[..]);
        RecordBatch::try_from_iter([("a", Arc::new(Int32Array::from(values)) as _)]).unwrap()
    };
    (0..rows.div_ceil(BATCH_ROWS)).into_par_iter().map(batch).collect()
}

fn session(table: &BwdTable, settings: Settings) -> SessionContext {
    let context = SessionContext::new_with_config(SessionConfig::new().with_option_extension(settings));
    datafusion_bwd::enable(&context);
    context.register_table("t", Arc::new(table.clone())).unwrap();
    context
}

/// Counts a range through SQL. Returns the count, and the time that the operator reports for a stage.
async fn range_count(context: &SessionContext, low: i32, stage: &str) -> (i64, Duration) {
    let query = format!("SELECT count(*) FROM t WHERE a BETWEEN {low} AND {}", low + RANGE);
    let frame = context.sql(&query).await.unwrap();
    let (task, plan) = (Arc::new(frame.task_ctx()), frame.create_physical_plan().await.unwrap());
    let count = collect(Arc::clone(&plan), task).await.unwrap()[0].column(0).as_primitive::<Int64Type>().value(0);
    let time = plan.metrics().and_then(|metrics| metrics.sum_by_name(stage)).map_or(0, |time| time.as_usize());
    (count, Duration::from_nanos(time as u64))
}

fn main() {
    let rows = std::env::var("BWD_BENCH_ROWS").map_or(1 << 26, |rows| rows.parse().unwrap());
    let devices = std::env::var("BWD_BENCH_DEVICES").unwrap_or_else(|_| "auto".into());
    let (on_cpu, on_device) =
        (Settings::default().with_devices("none"), Settings::default().with_devices(devices).with_require_device(true));
    let (runtime, batches) = (Runtime::new().unwrap(), random_batches(rows));
    let decompose = |settings: &Settings| {
        runtime
            .block_on(BwdTable::from_batches(batches[0].schema(), batches.clone(), &Split::default(), settings.clone()))
            .unwrap()
    };
    let bound = Cell::new(123_456_789);
    let next_bound = || bound.replace(bound.get() + 1);

    let mut criterion = Criterion::default()
        .sample_size(10)
        .warm_up_time(Duration::from_millis(200))
        .measurement_time(Duration::from_secs(1))
        .configure_from_args();
    let mut group = criterion.benchmark_group("stages");
    group.sampling_mode(SamplingMode::Flat).throughput(Throughput::Elements((batches.len() * BATCH_ROWS) as u64));
    group.bench_function("decomposition", |bencher| {
        bencher.iter_batched(|| (), |()| decompose(&on_cpu), BatchSize::PerIteration)
    });

    let table = decompose(&on_device);
    let (cpu, device) = (session(&table, on_cpu), session(&table, on_device));
    group.bench_function("decoding", |bencher| {
        bencher.iter(|| {
            runtime.block_on(async {
                let partitions = cpu.table("t").await.unwrap().execute_stream_partitioned().await.unwrap();
                let drained = partitions.into_iter().map(|batches| {
                    tokio::spawn(batches.try_for_each(|batch| async move {
                        std::hint::black_box(batch);
                        Ok(())
                    }))
                });
                futures::stream::iter(drained.collect::<Vec<_>>())
                    .for_each(|task| async { task.await.unwrap().unwrap() })
                    .await;
            })
        })
    });
    group.bench_function("cpu_scan", |bencher| bencher.iter(|| runtime.block_on(range_count(&cpu, next_bound(), ""))));

    let found = runtime
        .block_on(async {
            device.sql("SELECT name FROM bwd_devices() WHERE in_use ORDER BY kind DESC").await?.collect().await
        })
        .unwrap();
    let Some(name) = found.iter().find_map(|batch| batch.column(0).as_string::<i32>().iter().next().flatten()) else {
        return println!(
            "No device is in use, so approximation and refinement are not measured. Try BWD_BENCH_DEVICES=all."
        );
    };
    let plain = plain_kernel::PlainColumn::new(
        name,
        batches.iter().map(|batch| &batch.column(0).as_primitive::<Int32Type>().values()[..]),
    );
    let low = next_bound();
    assert_eq!(plain.count(low, low + RANGE), runtime.block_on(range_count(&device, low, "")).0);
    group.bench_function("plain_int32_kernel", |bencher| bencher.iter(|| plain.count(next_bound(), low + RANGE)));

    let stage =
        |name: &str, runs: u64| (0..runs).map(|_| runtime.block_on(range_count(&device, next_bound(), name)).1).sum();
    group.bench_function("approximation", |bencher| bencher.iter_custom(|runs| stage("device_time", runs)));
    group.bench_function("count_with_16_clients", |bencher| {
        bencher.iter_custom(|runs| {
            let (started, each) = (Instant::now(), runs.div_ceil(CLIENTS));
            let client = |context: SessionContext, low: i32| async move {
                for run in 0..each {
                    range_count(&context, low + 1000 * run as i32, "").await;
                }
            };
            runtime
                .block_on(futures::future::try_join_all(
                    (0..CLIENTS).map(|_| runtime.spawn(client(device.clone(), next_bound()))),
                ))
                .unwrap();
            started.elapsed().mul_f64(runs as f64 / (each * CLIENTS) as f64)
        })
    });
    for bits in [12, 8] {
        runtime.block_on(table.set_split(&format!("a={bits}").parse().unwrap())).unwrap();
        // Summed over the threads that refine.
        group.bench_function(format!("refinement_at_{bits}_bits"), |bencher| {
            bencher.iter_custom(|runs| stage("refine_time", runs))
        });
    }
    group.finish();
}
