//! Finding devices, sharing work among them, their budget, and the cache of built programs.

use std::path::Path;
use std::process::Stdio;

use datafusion::prelude::SessionContext;
use datafusion_bwd::Settings;

use crate::support::*;

const COUNT: &str = "SELECT count(*) FROM t WHERE a BETWEEN 1000001 AND 9000001";
const USED: &str = "SELECT max(used_bytes) FROM bwd_devices()";
const TWO_DEVICES: [(&str, &str); 2] = [("POCL_DEVICES", "pthread pthread"), ("BWD_TEST_DEVICES", "portable")];

/// A session with `t` decomposed, and the answer to [`COUNT`].
async fn decomposed(settings: Settings, rows: usize) -> (SessionContext, String) {
    let context = session(settings);
    let expected = text(&context, &format!("{}; {COUNT}", create_spread("t", rows))).await;
    text(&context, "SELECT * FROM bwd_decompose('t')").await;
    (context, expected)
}

async fn runs_without_devices(cause: &str) {
    let (context, expected) = decomposed(Settings::default().with_devices("all").with_min_device_rows(0), 1000).await;
    assert_eq!(
        (text(&context, COUNT).await, number(&context, "SELECT count(*) FROM bwd_devices()").await),
        (expected, 0)
    );
    assert!(datafusion_bwd::missing_gpu_advice().await.unwrap().contains(cause));
    text(&context, "SET bwd.require_device = true").await;
    assert_fails(&context, COUNT, cause).await;
}

#[tokio::test]
async fn without_an_opencl_library() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("libOpenCL.so.1"), "").unwrap();
    if !delegated(&[("LD_LIBRARY_PATH", folder.path().to_str().unwrap())]) {
        runs_without_devices("the OpenCL loader is not installed").await;
    }
}

#[tokio::test]
async fn without_a_platform() {
    let folder = tempfile::tempdir().unwrap();
    if !delegated(&[("OCL_ICD_VENDORS", folder.path().to_str().unwrap()), ("OCL_ICD_FILENAMES", "")]) {
        runs_without_devices("no GPU was found").await;
    }
}

#[tokio::test]
async fn a_process_that_decomposes_nothing_loads_no_driver() {
    if !delegated(&[]) {
        text(&session(on_device()), &format!("{}; {COUNT}; SELECT * FROM bwd_columns()", create_spread("t", 1000)))
            .await;
        assert!(!std::fs::read_to_string("/proc/self/maps").unwrap().contains("libOpenCL"));
    }
}

#[test]
fn sixteen_sessions_start_at_once() {
    if delegated(&[]) {
        return;
    }
    let start = std::sync::Barrier::new(16);
    let client = || {
        start.wait();
        tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
            let (context, expected) = decomposed(on_device(), 5000).await;
            let run = run(&context, COUNT).await;
            assert_eq!((run.text(), run.metric("device_rows")), (expected, 5000));
        })
    };
    std::thread::scope(|scope| (0..16).for_each(|_| drop(scope.spawn(client))));
}

#[tokio::test]
async fn the_program_cache_survives_races_and_damage() {
    if is_child() {
        let (context, _) = decomposed(on_device(), 1000).await;
        return assert_eq!(text(&context, "SELECT sum(id) FROM t WHERE id > 989").await, "9945");
    }
    let folder = tempfile::tempdir().unwrap();
    let start = |cache: &Path| {
        child().env("BWD_CACHE_DIR", cache).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    };
    // Fills the driver's own cache, so that eight processes do not all compile. No folder can be made here.
    assert_passes(start(Path::new("/dev/null/cache")).wait_with_output());
    for process in (0..8).map(|_| start(folder.path())).collect::<Vec<_>>() {
        assert_passes(process.wait_with_output());
    }
    let entries = || std::fs::read_dir(folder.path()).unwrap().map(|entry| entry.unwrap().path()).collect::<Vec<_>>();
    assert!(entries().len() >= 3 && entries().iter().all(|entry| entry.extension().unwrap() == "program"));
    entries().iter().for_each(|entry| std::fs::write(entry, &std::fs::read(entry).unwrap()[..100]).unwrap());
    assert_passes(start(folder.path()).wait_with_output());
    assert!(entries().iter().any(|entry| entry.metadata().unwrap().len() > 100));
}

#[tokio::test]
async fn a_new_literal_builds_nothing_and_no_query_waits_for_a_build() {
    let folder = tempfile::tempdir().unwrap();
    if delegated(&[("BWD_CACHE_DIR", folder.path().to_str().unwrap())]) {
        return;
    }
    let (context, _) = decomposed(preferring_device(), 1000).await;
    let entries = async || {
        // This waits for builds.
        text(&context, USED).await;
        std::fs::read_dir(std::env::var("BWD_CACHE_DIR").unwrap()).unwrap().count()
    };
    let query = |literal: i64| format!("SELECT sum(id * (id + {literal})) FROM t WHERE id < {literal}");
    let (before, first) = (entries().await, run(&context, &query(3)).await);
    assert!(
        first.text() == "14" && first.explain().contains("still being built") && first.metric("device_rows") == 1000
    );
    assert_eq!(entries().await, before + 1);
    let second = run(&context, &query(4)).await;
    assert!(second.text() == "38" && !second.explain().contains("detours"));
    assert_eq!(entries().await, before + 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_budget_holds() {
    if delegated(&[]) {
        return;
    }
    let (context, expected) = decomposed(on_device(), 1_000_000).await;
    let bits = async |column: &str| {
        number(
            &context,
            &format!("SELECT device_bits FROM bwd_columns() WHERE table_name = 't' AND column_name = '{column}'"),
        )
        .await
    };
    assert_eq!(bits("b").await, 24);

    // A lower cap costs trailing bits, first those of the columns that no query uses.
    text(&context, "SET bwd.device_memory = '3M'").await;
    assert_eq!(text(&context, COUNT).await, expected);
    assert!(number(&context, USED).await <= 3 << 20 && bits("a").await >= 12 && bits("b").await < 12);
    text(&context, "SELECT count(*) FROM t WHERE b < 4242").await;
    assert!(bits("b").await >= 9);

    // Little scratch memory means more launches, not another answer.
    let many = run(&context, "SELECT id FROM t WHERE a < 400001 OR b < 77").await;
    assert_eq!((many.metric("device_rows"), many.metric("fallbacks")), (1_000_000, 0));
    text(&context, &create_spread("u", 1_000_000)).await;
    assert_eq!(
        cells(&many.batches).len() as u64,
        number(&context, "SELECT count(*) FROM u WHERE a < 400001 OR b < 77").await
    );

    assert_fails(&context, "SELECT * FROM bwd_decompose('u', '*=20')", "bwd.device_memory allows 3.0 MB").await;
    assert_eq!(number(&context, "SELECT count(*) FROM bwd_columns() WHERE table_name = 'u'").await, 0);
    assert_eq!(number(&context, "SELECT max(device_bits) FROM bwd_decompose('u', 'a=12, *=0')").await, 12);
    assert!(number(&context, USED).await <= 3 << 20 && bits("a").await < 12);
    assert_eq!(text(&context, COUNT).await, expected);

    text(&context, "SET bwd.device_memory = '0'; SET bwd.require_device = false").await;
    assert_eq!((text(&context, COUNT).await, number(&context, USED).await), (expected, 0));
    text(&context, "SET bwd.device_memory = 'auto'").await;
    assert_eq!(bits("b").await, 24);
    drop(many);
    assert_eq!(number(&context, &format!("DROP TABLE t; DROP TABLE u; {USED}")).await, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn two_devices_share_a_query_and_then_a_table() {
    if delegated(&TWO_DEVICES) {
        return;
    }
    let (context, expected) = decomposed(on_device(), 2 << 22).await;
    let device_bytes = "SELECT CAST(sum(device_bytes) * 10 / sum(host_bytes) AS INT) FROM bwd_columns()";
    assert_eq!(number(&context, "SELECT count(*) FROM bwd_devices() WHERE in_use AND used_bytes > 0").await, 2);
    assert_eq!(number(&context, device_bytes).await, 20);
    for cap in ["auto", "50M"] {
        text(&context, &format!("SET bwd.device_memory = '{cap}'")).await;
        let run = run(&context, COUNT).await;
        assert_eq!((run.text(), run.metric("device_rows"), run.metric("refined_rows")), (expected.clone(), 2 << 22, 0));
        assert!(run.explain().contains(" + "), "{}", run.explain());
    }
    // Neither could hold all of it, so each has half the segments, whole.
    assert_eq!(number(&context, device_bytes).await, 10);
}

/// Small enough for a simulator; `tests/oclgrind` runs it under one.
#[tokio::test]
async fn every_kernel_path_runs() {
    let (context, reference) = (session(on_device()), stock());
    let create = "CREATE TABLE t AS SELECT value * 10368889 % 16777216 AS a, nullif(value * 7654321 % 16777213, 0) AS b, \
                  value % 3 AS few, value AS many, value * 1099511627791 AS wide, value / 1048576.0 AS f, \
                  value % 170 / 10000.0 AS digits FROM range(17000)";
    let dimension = "CREATE TABLE d AS SELECT value AS dense, value * 1099511627791 AS sparse, value % 5 AS v \
                     FROM range(0, 17000, 7)";
    for context in [&context, &reference] {
        text(context, &format!("{create}; {dimension}")).await;
    }
    // Oclgrind runs one kernel at a time, so no scan may have several partitions.
    text(&context, "SET datafusion.optimizer.enable_round_robin_repartition = false").await;
    let list: Vec<_> = (0..40).map(|row: i64| (row * 10368889 % 16777216).to_string()).collect();
    let queries = [
        "SELECT count(*) FROM t WHERE (a BETWEEN 1000001 AND 9000001 OR b < 77777) AND few <> 1".to_owned(),
        "SELECT many, wide FROM t WHERE a < 100001 ORDER BY many".into(),
        "SELECT bit_xor(many) FROM t WHERE a > 100001".into(),
        format!("SELECT count(*) FROM t WHERE a IN ({}) OR (a < b AND many < 999)", list.join(", ")),
        "SELECT count(*) FROM t WHERE f < digits AND many < 9999".into(),
        "SELECT few, sum(wide), min(many), max(wide), sum(f), count(b) FROM t WHERE a < 2000001 GROUP BY 1 ORDER BY 1"
            .into(),
        "SELECT sum(many), count(b), sum(few) FILTER (WHERE many > 99) FROM t WHERE a < 2000001".into(),
        "SELECT many, sum(wide) FROM t WHERE a < 200001 GROUP BY 1 ORDER BY 1".into(),
        "SELECT count(*) FROM t WHERE many IN (SELECT dense FROM d) AND wide NOT IN (SELECT sparse FROM d WHERE v = 1)"
            .into(),
        "SELECT v, sum(few * dense) FROM t JOIN d ON many = dense WHERE few < v GROUP BY 1 ORDER BY 1".into(),
        "SELECT sum(v) FROM t JOIN d ON wide = sparse".into(),
        "SELECT count(*) FROM t WHERE many IN (SELECT many FROM t WHERE a < 9000001)".into(),
    ];
    for split in ["*=64", "a=7, b=3"] {
        text(&context, &format!("SELECT * FROM bwd_decompose('t', '{split}')")).await;
        for query in &queries {
            let run = run(&context, query).await;
            assert_eq!((run.text(), run.metric("device_rows")), (text(&reference, query).await, 17000), "{query}");
            assert!(!run.explain().contains("detours"), "{}", run.explain());
        }
    }
}

/// A lost carry between work items would show only now and then.
#[tokio::test(flavor = "multi_thread")]
async fn wide_sums_carry_every_time() {
    let context = session(on_device());
    let value = "CAST((value % 3 - 1) * 9000000000000000000 + value AS DECIMAL(38, 0))";
    let query = "SELECT g, sum(v) FROM t WHERE id > 5 GROUP BY g ORDER BY g";
    let create = format!("CREATE TABLE t AS SELECT value AS id, value % 2 AS g, {value} AS v FROM range(100000)");
    let expected = text(&context, &format!("{create}; {query}")).await;
    text(&context, "SELECT * FROM bwd_decompose('t')").await;
    for _ in 0..50 {
        let run = run(&context, query).await;
        assert_eq!((&run.text(), run.metric("device_rows"), run.has("BwdAggregateExec")), (&expected, 100_000, true));
    }
}

/// A process that exits while a driver is being loaded crashes.
#[test]
fn a_dropped_search_for_devices_has_ended() {
    if delegated(&[]) {
        return;
    }
    futures::FutureExt::now_or_never(datafusion_bwd::missing_gpu_advice());
    assert!(futures::FutureExt::now_or_never(datafusion_bwd::missing_gpu_advice()).is_some());
}

/// A driver that divides them as singles may be off in the last bit.
#[tokio::test]
async fn quotients_of_singles_are_rounded_correctly() {
    let context = session(on_device());
    let query = "SELECT max(v / CAST(7 AS REAL)) FROM t GROUP BY id ORDER BY id";
    let create = "CREATE TABLE t AS SELECT value AS id, CAST(sqrt(value) AS REAL) AS v FROM range(500)";
    let expected = text(&context, &format!("{create}; {query}")).await;
    text(&context, "SELECT * FROM bwd_decompose('t')").await;
    let run = run(&context, query).await;
    assert_eq!((run.text(), run.metric("device_rows"), run.has("BwdAggregateExec")), (expected, 500, true));
}
