//! Columns that are not decomposed: those that stay in Parquet files, and those in memory.

use std::path::Path;

use datafusion::prelude::SessionContext;
use rand::prelude::*;

use crate::support::*;

/// Sessions with and without the extension, on three files whose `note` ascends with `v`.
async fn sorted_notes(folder: &Path) -> (SessionContext, SessionContext) {
    let (ours, stock, folder) = (session(preferring_device()), stock(), folder.display());
    let options = "SET datafusion.execution.parquet.max_row_group_size = 7000;
        SET datafusion.execution.parquet.data_page_row_count_limit = 1000;
        SET datafusion.execution.parquet.bloom_filter_on_write = true";
    text(&stock, options).await;
    for first in [0, 30_000, 60_000] {
        let columns = "value AS v, value * 7919 % 1009 AS k, md5(CAST(value AS TEXT)) AS hash,
            CASE WHEN value NOT BETWEEN 40000 AND 40009 THEN CAST(value + 950000 AS TEXT) END AS note";
        let rows = format!("SELECT {columns} FROM range({first}, {}) ORDER BY v", first + 30_000);
        text(&stock, &format!("COPY ({rows}) TO '{folder}/{first}.parquet'")).await;
    }
    let create = format!("CREATE EXTERNAL TABLE t STORED AS PARQUET LOCATION '{folder}/'");
    text(&stock, &create).await;
    // The files are read in several byte ranges.
    text(&ours, "SET datafusion.optimizer.repartition_file_min_size = 1").await;
    text(&ours, &format!("{create}; SELECT * FROM bwd_decompose('t', 'v=8')")).await;
    (ours, stock)
}

#[tokio::test(flavor = "multi_thread")]
async fn the_files_indexes_spare_fetching_rows() {
    let folder = tempfile::tempdir().unwrap();
    let ((ours, stock), mut rng) = (sorted_notes(folder.path()).await, StdRng::seed_from_u64(1));
    for round in 0..40 {
        let (row, share) = (rng.random_range(0..40_000), [1009, 600, 60, 5][round % 4]);
        let note = row + 950_000;
        let filter = match round % 5 {
            0 => format!("note = '{note}'"),
            1 => format!("note BETWEEN '{note}' AND '{}'", note + rng.random_range(0..9000)),
            2 => format!("hash = md5('{}')", row * 2),
            3 => format!("(note IS NULL OR v = {})", row * 2),
            _ => format!("note LIKE '{}%' AND hash LIKE '%a%'", 1000 + row / 1000),
        };
        let query = format!("SELECT * FROM t WHERE {filter} AND k < {share} ORDER BY v");
        let found = run(&ours, &query).await;
        assert_eq!(found.text(), text(&stock, &query).await, "{query}");
        assert!(found.metric("pruned_rows") > 20 * share, "{query}: {}", found.explain());
    }
    for filter in ["k < 500", "k < 50 AND hash > '1'", "(v < 100 OR v BETWEEN 29000 AND 31000 OR v > 89000) AND k > 9"]
    {
        let query =
            format!("SELECT count(note), count(*) FILTER (WHERE hash = md5(CAST(v AS TEXT))) FROM t WHERE {filter}");
        assert_eq!(text(&ours, &query).await, text(&stock, &query).await, "{query}");
    }
    text(&ours, "SET datafusion.execution.target_partitions = 1; SET datafusion.execution.batch_size = 1000").await;
    for order in ["note", "note DESC, v", "hash"] {
        let query = format!("SELECT * FROM t ORDER BY {order} LIMIT 20");
        let found = run(&ours, &query).await;
        assert_eq!(found.text(), text(&stock, &query).await, "{query}");
        assert!(order == "hash" || found.metric("pruned_rows") > 0, "{query}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn footers_answer_counts_and_extremes() {
    let folder = tempfile::tempdir().unwrap();
    let (ours, stock) = sorted_notes(folder.path()).await;
    let query = "SELECT count(*), count(note), min(note), max(note), max(v) FROM t";
    let found = run(&ours, query).await;
    assert_eq!((found.text(), found.has("BwdScanExec")), (text(&stock, query).await, false));
    assert_eq!(text(&ours, "SELECT min(CAST(note AS INT)), max(CAST(note AS INT)) FROM t").await, "950000 1039999");
    for query in [
        "SELECT count(note), max(note) FROM t WHERE v > 60000",
        "SELECT count(note) FILTER (WHERE v < 5) FROM t",
        "SELECT count(DISTINCT note), count(hash) FROM t",
        "SELECT count(hash) FROM (SELECT * FROM t LIMIT 7)",
    ] {
        assert_eq!(text(&ours, query).await, text(&stock, query).await, "{query}");
    }
    std::fs::remove_file(folder.path().join("30000.parquet")).unwrap();
    assert_eq!(text(&ours, query).await, "60000 60000 1010000 979999 89999");
}

#[tokio::test(flavor = "multi_thread")]
async fn in_memory_it_sorts_and_counts_as_on_stock() {
    let (ours, stock) = (session(on_cpu()), stock());
    let create = "CREATE TABLE t AS SELECT value AS id, value % 1000 AS k,
        CASE WHEN value % 9000 > 0 THEN md5(CAST(value AS TEXT)) END AS note FROM range(200000)";
    text(&ours, &format!("{create}; SELECT * FROM bwd_decompose('t')")).await;
    text(&stock, create).await;
    for query in [
        "SELECT * FROM t ORDER BY note LIMIT 10",
        "SELECT * FROM t ORDER BY note DESC, id LIMIT 40",
        "SELECT * FROM t WHERE note LIKE '%ab%' AND k < 900 ORDER BY reverse(note) LIMIT 10",
        "SELECT * FROM t ORDER BY id * k % 100003 DESC, id LIMIT 10",
        // The key fails on rows that the subquery removes.
        "SELECT * FROM t WHERE k > (SELECT min(k) FROM t) ORDER BY id / k DESC, id LIMIT 10",
    ] {
        assert_eq!(text(&ours, query).await, text(&stock, query).await, "{query}");
    }
    let counted = run(&ours, "SELECT count(note) FROM t").await;
    assert_eq!((counted.text(), counted.has("BwdScanExec")), ("199977".into(), false));
    assert_eq!(text(&ours, "DELETE FROM t WHERE id < 10; SELECT count(note) FROM t").await, "199968");
}

#[tokio::test(flavor = "multi_thread")]
async fn arrays_of_any_length_stay_beside_their_decoded_rows() {
    for batch_size in [700, 8192, 20_011] {
        let (ours, stock) = (session(preferring_device()), stock());
        let create = format!(
            "SET datafusion.execution.batch_size = {batch_size};
            CREATE TABLE t AS SELECT value AS id, value * 7919 % 1009 AS k, [value, -value] AS pair,
                arrow_cast(nullif(repeat('é', value % 11), ''), 'Utf8') AS word,
                CASE WHEN value % 90 > 0 THEN md5(CAST(value AS TEXT)) END AS note FROM range(90000);
            SET datafusion.execution.batch_size = 8192"
        );
        text(&ours, &format!("{create}; SELECT * FROM bwd_decompose('t')")).await;
        text(&stock, &create).await;
        for filter in ["k < 9", "k < 250", "k < 600", "k < 950 AND note LIKE '%a%b%'", "id BETWEEN 5003 AND 31000"] {
            let query = format!("SELECT * FROM t WHERE {filter} ORDER BY id");
            assert_eq!(text(&ours, &query).await, text(&stock, &query).await, "{query}");
        }
        // Nearly all rows are chosen, and the second filter fails on the others.
        let counted = text(&ours, "SELECT count(*) FROM t WHERE k > 0 AND pair[1] / k > 100").await;
        let guarded = "SELECT count(*) FROM t WHERE pair[1] / nullif(k, 0) > 100";
        assert_eq!(counted, text(&stock, guarded).await);
    }
}

#[tokio::test]
async fn arrays_whose_dictionaries_would_overflow_are_not_joined() {
    let context = session(on_cpu());
    let create = "SET datafusion.execution.batch_size = 1000;
        CREATE TABLE t AS SELECT value AS v, arrow_cast('d' || (value / 10), 'Dictionary(Int8, Utf8)') AS d FROM range(6000);
        SET datafusion.execution.batch_size = 8192; SELECT * FROM bwd_decompose('t')";
    text(&context, create).await;
    for (limit, rows) in [("", 1800), ("LIMIT 5", 5)] {
        let run = run(&context, &format!("SELECT v, d FROM t WHERE v % 10 < 3 {limit}")).await;
        assert_eq!(run.batches.iter().map(|batch| batch.num_rows()).sum::<usize>(), rows);
    }
}
