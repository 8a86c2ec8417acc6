//! The same selections through SQL, the DataFrame API and the bulk API, beside stock DataFusion,
//! and how soon a dropped query on the last table of `int` stops.
//!
//! `BWD_BENCH_ROWS` lists the tables' sizes (default `1000,1000000`), `BWD_BENCH_TYPES` the filtered column's types
//! (default all), and `BWD_BENCH_DEVICES` names the devices (default `auto`).

use std::sync::Arc;
use std::time::{Duration, Instant};

use datafusion::arrow::array::{AsArray, RecordBatch};
use datafusion::arrow::datatypes::Int64Type;
use datafusion::common::{Result, ScalarValue};
use datafusion::prelude::{SessionConfig, SessionContext, col, lit};
use datafusion_bwd::{BwdTable, Settings, Split};

/// As in the `bwd` binary.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Each maps the numbers below [`KEYS`] to values, in order.
const TYPES: [(&str, &str); 8] = [
    ("int", "CAST({} AS INT)"),
    ("bigint", "{} * 46116860184273 + {} % 7"),
    ("double", "sqrt({})"),
    ("decimal", "CAST({} / 100.0 AS DECIMAL(15, 2))"),
    ("date", "DATE '1970-01-01' + CAST({} AS INT)"),
    ("timestamp", "CAST(DATE '1970-01-01' + CAST({} AS INT) AS TIMESTAMP)"),
    ("string", "concat('name ', 100000 + {} / 2)"),
    ("boolean", "({} >= 10000)"),
];
/// The numbers of the values of `k` lie evenly below this prime.
const KEYS: i32 = 100_003;
const REPEATS: usize = 5;

/// A value of `k`.
struct Bound {
    sql: String,
    value: ScalarValue,
}

/// One for each run, from the value with this number on.
async fn bounds(stock: &SessionContext, value: &str, number: i32) -> Result<Vec<Bound>> {
    let mut bounds = Vec::new();
    // Two numbers share a string, as a dictionary holds fewer than `KEYS`.
    for number in (number..).step_by(2).take(REPEATS) {
        let sql = value.replace("{}", &number.to_string());
        let batches = stock.sql(&format!("SELECT {sql}")).await?.collect().await?;
        bounds.push(Bound { sql, value: ScalarValue::try_from_array(batches[0].column(0), 0)? });
    }
    Ok(bounds)
}

/// The median time in milliseconds, and each run's rows.
async fn time(bounds: &[Bound], run: impl AsyncFn(&Bound) -> Result<usize>) -> Result<(f64, Vec<usize>)> {
    let (mut times, mut rows) = (Vec::new(), Vec::new());
    for bound in bounds {
        let started = Instant::now();
        rows.push(run(bound).await?);
        times.push(started.elapsed().as_secs_f64() * 1e3);
    }
    times.sort_by(f64::total_cmp);
    Ok((times[times.len() / 2], rows))
}

fn rows_in(batches: Vec<RecordBatch>) -> usize {
    batches.iter().map(RecordBatch::num_rows).sum()
}

async fn by_frame(context: &SessionContext, bound: &Bound, counts: bool) -> Result<usize> {
    let frame = context.table("t").await?.filter(col("k").lt(lit(bound.value.clone())))?;
    if counts { frame.count().await } else { frame.collect().await.map(rows_in) }
}

async fn by_sql(context: &SessionContext, bound: &Bound, counts: bool) -> Result<usize> {
    let query = format!("SELECT {} FROM t WHERE k < {}", if counts { "count(*)" } else { "k, v" }, bound.sql);
    let batches = context.sql(&query).await?.collect().await?;
    Ok(if counts { batches[0].column(0).as_primitive::<Int64Type>().value(0) as usize } else { rows_in(batches) })
}

async fn by_table(table: &BwdTable, bound: &Bound, counts: bool) -> Result<usize> {
    let filter = col("k").lt(lit(bound.value.clone()));
    if counts { table.count(filter).await } else { table.select(&["k", "v"], filter).await.map(rows_in) }
}

fn processor_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a live `timespec`.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// Drops a query that has run for a moment, and says how much later the process is idle.
async fn time_to_stop(context: &SessionContext, query: &str) -> Result<String> {
    // Longer than a scheduler's tick, at which other threads' times are counted.
    const WINDOW: Duration = Duration::from_millis(5);
    let running = tokio::spawn(context.sql(query).await?.collect());
    tokio::time::sleep(WINDOW).await;
    if running.is_finished() {
        return running.await.expect("the query panicked").map(|_| "ends too soon to be dropped".into());
    }
    let dropped = Instant::now();
    running.abort();
    loop {
        let (since, before) = (dropped.elapsed(), processor_time());
        tokio::time::sleep(WINDOW).await;
        if processor_time() - before < WINDOW / 4 {
            return Ok(format!("stops within {since:.0?}"));
        }
    }
}

/// A table `t` in a stock session, decomposed, and in a session of ours. `value` is one of [`TYPES`].
async fn tables(rows: usize, value: &str, settings: &Settings) -> Result<(SessionContext, BwdTable, SessionContext)> {
    let (stock, key) = (SessionContext::new(), value.replace("{}", &format!("(value * 2654435761 % {KEYS})")));
    let columns = format!("{key} AS k, CAST(value % 977 AS INT) AS v");
    stock.sql(&format!("CREATE TABLE t AS SELECT {columns} FROM range({rows})")).await?;
    let table =
        BwdTable::from_stream(stock.table("t").await?.execute_stream().await?, &Split::default(), settings.clone())
            .await?;
    let ours = SessionContext::new_with_config(SessionConfig::new().with_option_extension(settings.clone()));
    datafusion_bwd::enable(&ours);
    ours.register_table("t", Arc::new(table.clone()))?;
    Ok((stock, table, ours))
}

/// Returns our session.
async fn measure(rows: usize, (data_type, value): (&str, &str), settings: &Settings) -> Result<SessionContext> {
    let (stock, table, ours) = tables(rows, value, settings).await?;
    for (number, counts) in [(KEYS / 2, true), (KEYS / 1000, false), (KEYS / 10, false)] {
        let bounds = bounds(&stock, value, number).await?;
        let runs = [
            time(&bounds, async |bound| by_sql(&ours, bound, counts).await).await?,
            time(&bounds, async |bound| by_frame(&ours, bound, counts).await).await?,
            time(&bounds, async |bound| by_table(&table, bound, counts).await).await?,
            time(&bounds, async |bound| by_frame(&stock, bound, counts).await).await?,
        ];
        assert!(runs.iter().all(|(_, rows)| *rows == runs[0].1), "the answers differ");
        let (result, kept) = (if counts { "Count" } else { "Rows" }, 100.0 * runs[0].1[0] as f64 / rows as f64);
        let times = runs.map(|(time, _)| format!("{time:.2}")).join(" | ");
        println!("| {rows} | {data_type} | {result} of {kept:.1}% | {times} |");
    }
    Ok(ours)
}

async fn times_to_stop(context: &SessionContext) -> Result<Vec<String>> {
    let mut lines = Vec::new();
    for query in [
        "SELECT k, v FROM t WHERE k > 50000",
        "SELECT k, max(v * k) FROM t GROUP BY k",
        "SELECT count(*) FROM t WHERE k % 7 = v % 11 + 7",
        "SELECT sum(v) FROM t WHERE k IN (SELECT k FROM t WHERE v < 500)",
    ] {
        let first = time_to_stop(context, query).await?;
        // This waits for any kernel build that the first run has started.
        context.sql("SELECT * FROM bwd_devices()").await?.collect().await?;
        lines.push(format!("{query}: the first run {first}, and the next {}", time_to_stop(context, query).await?));
    }
    Ok(lines)
}

#[tokio::main]
async fn main() -> Result<()> {
    let sizes = std::env::var("BWD_BENCH_ROWS").unwrap_or_else(|_| "1000,1000000".into());
    let settings =
        Settings::default().with_devices(std::env::var("BWD_BENCH_DEVICES").unwrap_or_else(|_| "auto".into()));
    let sizes: Vec<usize> = sizes.split(',').map(|rows| rows.parse().expect("BWD_BENCH_ROWS lists numbers")).collect();
    let wanted = std::env::var("BWD_BENCH_TYPES").ok();
    let is_wanted = |name| wanted.as_ref().is_none_or(|names| names.split(',').any(|wanted| wanted == name));
    println!("| Rows | Type | Query | SQL | DataFrame | Bulk | Stock DataFrame |");
    println!("| ---: | --- | --- | ---: | ---: | ---: | ---: |");
    let mut stops = Vec::new();
    for rows in &sizes {
        for data_type in TYPES.into_iter().filter(|(name, _)| is_wanted(*name)) {
            let ours = measure(*rows, data_type, &settings).await?;
            if data_type == TYPES[0] && Some(rows) == sizes.last() {
                stops = times_to_stop(&ours).await?;
            }
        }
    }
    stops.iter().for_each(|line| println!("{line}"));
    Ok(())
}
