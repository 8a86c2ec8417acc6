//! Tables that follow their files.

use std::path::Path;
use std::sync::Arc;

use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::object_store::memory::InMemory;
use datafusion::prelude::SessionContext;
use futures::StreamExt;
use rand::prelude::*;

use crate::support::*;

async fn write(context: &SessionContext, rows: &str, path: impl AsRef<Path>) {
    text(context, &format!("COPY ({rows}) TO '{}'", path.as_ref().display())).await;
}

async fn open(context: &SessionContext, definition: &str, location: impl AsRef<Path>, split: &str) {
    let definition = definition.replace('@', &format!("LOCATION '{}'", location.as_ref().display()));
    run(context, &format!("CREATE EXTERNAL TABLE t {definition}")).await;
    run(context, &format!("SELECT * FROM bwd_decompose('t', '{split}')")).await;
}

fn numbers(first: i64, end: i64) -> String {
    format!("SELECT value AS v, 'the text of row ' || value AS note FROM range({first}, {end})")
}

#[tokio::test(flavor = "multi_thread")]
async fn added_replaced_and_removed_files_show_in_the_next_query() {
    for (seed, format) in ["parquet", "csv", "json", "arrow"].into_iter().enumerate() {
        let (context, folder, mut rng) =
            (session(on_device()), tempfile::tempdir().unwrap(), StdRng::seed_from_u64(seed as u64));
        let path = |number: usize| folder.path().join(format!("{number}.{format}"));
        let mut model = [Some(0..3000), None, None, None, None];
        write(&context, &numbers(0, 3000), path(0)).await;
        open(&context, &format!("STORED AS {format} @"), folder.path().join(""), "v=5").await;
        for _ in 0..15 {
            let (number, first) = (rng.random_range(0..model.len()), rng.random_range(-5000..5000));
            if model[number].take().is_some() && rng.random_bool(0.4) {
                std::fs::remove_file(path(number)).unwrap();
            } else {
                let rows = model[number].insert(first..first + [1, 700, 6000][rng.random_range(0..3)]);
                write(&context, &numbers(rows.start, rows.end), path(number)).await;
            }
            let mut expected: Vec<_> =
                model.iter().flatten().flat_map(Clone::clone).filter(|v| (first - 9..=first + 2).contains(v)).collect();
            expected.sort_unstable();
            let expected: Vec<_> = expected.iter().map(|v| format!("{v} the text of row {v}")).collect();
            let query = format!("SELECT v, note FROM t WHERE v BETWEEN {} AND {} ORDER BY v", first - 9, first + 2);
            assert_eq!(text(&context, &query).await, expected.join("; "), "{format}");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn only_changed_files_are_read_again() {
    let rows_read = Arc::new(std::sync::atomic::AtomicUsize::new(0));
    let (context, folder, last) = (session(on_cpu()), tempfile::tempdir().unwrap(), Arc::clone(&rows_read));
    let observer = datafusion_bwd::LoadObserver::new(move |progress| {
        last.store(progress.rows, std::sync::atomic::Ordering::Relaxed)
    });
    context.state_ref().write().config_mut().set_extension(Arc::new(observer));
    for number in 0..300 {
        std::fs::write(folder.path().join(format!("{number}.csv")), format!("v\n{number}\n{}\n", -number)).unwrap();
    }
    open(&context, "STORED AS CSV @", folder.path().join(""), "").await;
    assert_eq!(
        (
            number(&context, "SELECT segments FROM bwd_columns()").await,
            rows_read.load(std::sync::atomic::Ordering::Relaxed)
        ),
        (1, 600)
    );
    // Neither its size nor its modification time gives this change away.
    let modified = folder.path().join("8.csv").metadata().unwrap().modified().unwrap();
    std::fs::write(folder.path().join("8.csv"), "v\n9\n-9\n").unwrap();
    std::fs::File::open(folder.path().join("8.csv")).unwrap().set_modified(modified).unwrap();
    assert_eq!(number(&context, "SELECT count(*) FROM t WHERE v = 9").await, 2);
    std::fs::write(folder.path().join("7.csv"), "v\n1000\n2000\n3000\n").unwrap();
    assert_eq!(text(&context, "SELECT count(*), sum(v) FROM t").await, "601 6000");
    assert_eq!(rows_read.load(std::sync::atomic::Ordering::Relaxed), 3);
}

#[tokio::test(flavor = "multi_thread")]
async fn hive_partitions_in_an_object_store_take_inserts() {
    let context = session(on_device());
    context
        .register_object_store(ObjectStoreUrl::parse("memory://bucket").unwrap().as_ref(), Arc::new(InMemory::new()));
    text(&context, "COPY (SELECT value AS v, 'p' || (value % 2) AS part FROM range(10)) TO 'memory://bucket/t/' STORED AS PARQUET PARTITIONED BY (part)").await;
    open(&context, "STORED AS PARQUET @ PARTITIONED BY (part)", "memory://bucket/t/", "").await;
    text(&context, "INSERT INTO t VALUES (100, 'new')").await;
    write(&context, "SELECT 200 AS v", "memory://bucket/t/part=p1/more.parquet").await;
    assert_eq!(
        text(&context, "SELECT part, sum(v) FROM t WHERE part <> 'p0' GROUP BY part ORDER BY part").await,
        "new 100; p1 225"
    );
    assert_fails(&context, "DELETE FROM t", "backed by files").await;
}

#[tokio::test]
async fn a_column_that_only_newer_files_have_is_null_in_the_older() {
    let (context, folder) = (session(on_device()), tempfile::tempdir().unwrap());
    write(&context, "SELECT value AS id FROM range(5)", folder.path().join("old.parquet")).await;
    write(&context, "SELECT value AS id, value * 10 AS v FROM range(5, 8)", folder.path().join("recent.parquet")).await;
    open(&context, "(id BIGINT, v BIGINT) STORED AS PARQUET @", folder.path().join(""), "v=1").await;
    assert_eq!(text(&context, "SELECT id FROM t WHERE v > 50 OR (v IS NULL AND id > 3) ORDER BY id").await, "4; 6; 7");
}

#[tokio::test]
async fn a_truncated_file_is_named_and_can_be_mended() {
    let (context, folder) = (session(on_cpu()), tempfile::tempdir().unwrap());
    let path = folder.path().join("trips.parquet");
    write(&context, &numbers(0, 10), &path).await;
    open(&context, "STORED AS PARQUET @", &path, "").await;
    let whole = std::fs::read(&path).unwrap();
    std::fs::write(&path, &whole[..whole.len() / 2]).unwrap();
    assert_fails(&context, "SELECT count(*) FROM t", "trips.parquet").await;
    std::fs::write(&path, whole).unwrap();
    assert_eq!(number(&context, "SELECT count(*) FROM t").await, 10);
}

#[tokio::test(flavor = "multi_thread")]
async fn free_text_stays_in_parquet_and_never_mixes_versions() {
    let (context, folder) = (session(on_device()), tempfile::tempdir().unwrap());
    let path = folder.path().join("wide.parquet");
    // The file is read in several byte ranges.
    text(&context, "SET datafusion.execution.parquet.max_row_group_size = 7000; SET datafusion.optimizer.repartition_file_min_size = 1").await;
    write(&context, &format!("{} ORDER BY v", numbers(0, 60_000)), &path).await;
    open(&context, "STORED AS PARQUET @", &path, "v=8").await;
    let note = text(&context, "SELECT host_bytes, reason FROM bwd_columns() WHERE column_name = 'note'").await;
    assert_eq!(note, "0 too many distinct strings; read from Parquet when needed");
    assert_eq!(
        text(&context, "SELECT note FROM t WHERE v IN (0, 6999, 7000, 59999) AND note LIKE '%9' ORDER BY v").await,
        "the text of row 6999; the text of row 59999"
    );
    text(&context, "SET bwd.require_device = false").await;
    assert_eq!(number(&context, "SELECT count(*) FROM t WHERE note = 'the text of row ' || v").await, 60_000);

    let plan = context.sql("SELECT * FROM t WHERE v > 5").await.unwrap().create_physical_plan().await.unwrap();
    write(&context, &numbers(1, 60_001), &path).await;
    let error = plan.execute(0, context.task_ctx()).unwrap().next().await.unwrap().unwrap_err();
    assert!(error.to_string().contains("wide.parquet changed while the query was reading it"), "{error}");
    assert_eq!(
        text(&context, "SELECT * FROM bwd_decompose('t', '*=off'); SELECT * FROM t WHERE v = 60000").await,
        "60000 the text of row 60000"
    );
}

#[tokio::test]
async fn csv_reads_as_stock_reads_it() {
    let saved = [
        "\u{FEFF}id,city\n1,Oslo\n2,Bern\n",
        "id,city\r\n1,Oslo\r\n2,Bern\r\n",
        "id,city\n\n1,Oslo\n\n2,Bern",
        "id;city\n1;Oslo\n2;Bern\n",
    ];
    for content in saved {
        let (context, folder) = (session(on_cpu()), tempfile::tempdir().unwrap());
        std::fs::write(folder.path().join("t.csv"), content).unwrap();
        let delimiter = if content.contains(';') { ';' } else { ',' };
        open(
            &context,
            &format!("STORED AS CSV @ OPTIONS ('format.delimiter' '{delimiter}')"),
            folder.path().join("t.csv"),
            "",
        )
        .await;
        assert_eq!(text(&context, "SELECT * FROM t WHERE id > 0").await, "1 Oslo; 2 Bern", "{content:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_column_in_both_the_files_and_their_folders_is_named() {
    let (context, folder) = (session(on_cpu()), tempfile::tempdir().unwrap());
    write(&context, "SELECT 1 AS v, 2020 AS y", folder.path().join("y=2020/0.parquet")).await;
    let create = format!("CREATE EXTERNAL TABLE t STORED AS PARQUET LOCATION '{}/'", folder.path().display());
    text(&context, &create).await;
    assert_fails(&context, "SELECT * FROM bwd_decompose('t')", "two columns named y").await;
    let remedy = "DROP TABLE t; SET datafusion.execution.listing_table_factory_infer_partitions = false";
    let query = format!("{remedy}; {create}; SELECT * FROM bwd_decompose('t'); SELECT * FROM t");
    assert_eq!(text(&context, &query).await, "1 2020");
}
