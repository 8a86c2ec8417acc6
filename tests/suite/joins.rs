//! Which operators a join runs on. `sql_tests/joins.slt` and the generator check the answers.

use datafusion::prelude::SessionContext;

use crate::support::*;

async fn star() -> SessionContext {
    let context = session(on_device());
    let dimension = "CREATE TABLE d AS SELECT value * 19 AS k, value % 3 AS kind FROM range(1000)";
    text(&context, &format!("{}; {dimension}; SELECT * FROM bwd_decompose('t', 'id=9')", create_spread("t", 20_000)))
        .await;
    context
}

#[tokio::test]
async fn unique_keys_are_looked_up_and_a_split_key_is_refined() {
    let query = "SELECT kind, count(*) FROM t JOIN d ON id = k WHERE k < 900 GROUP BY kind ORDER BY kind";
    let run = run(&star().await, query).await;
    assert_eq!((run.text().as_str(), run.metric("device_rows")), ("0 16; 1 16; 2 16", 20_000));
    assert!((1..2000).contains(&run.metric("refined_rows")) && run.has("BwdJoinExec") && !run.has("HashJoinExec"));
    assert!(!run.explain().contains("stock_joins"), "{}", run.explain());
}

#[tokio::test]
async fn repeated_keys_go_to_stocks_join_and_explain_says_so() {
    let run = run(&star().await, "SELECT count(*), sum(id) FROM t JOIN d ON id = kind").await;
    assert_eq!((run.text().as_str(), run.metric("device_rows")), ("1000 999", 20_000));
    assert!(run.explain().contains("stock_joins=(the key kind is not unique)"), "{}", run.explain());
}

#[tokio::test]
async fn a_file_without_statistics_is_looked_up_only_if_it_is_small() {
    let (context, folder) = (star().await, tempfile::tempdir().unwrap());
    for (rows, is_looked_up) in [(100, true), (200_000, false)] {
        let path = folder.path().join(format!("{rows}.csv")).display().to_string();
        let create = format!("CREATE EXTERNAL TABLE f{rows} STORED AS CSV LOCATION '{path}'");
        text(&context, &format!("COPY (SELECT value AS k FROM range({rows})) TO '{path}'; {create}")).await;
        let run = run(&context, &format!("SELECT count(*) FROM t WHERE id IN (SELECT k FROM f{rows})")).await;
        assert_eq!((run.text(), run.has("BwdJoinExec")), (rows.min(20_000).to_string(), is_looked_up));
    }
}

#[tokio::test]
async fn stocks_join_hands_its_exact_keys_down_to_the_scan() {
    let run = run(&star().await, "SELECT median(id + kind) FROM d JOIN t ON id = k").await;
    assert!(run.has("BwdKeysExec") && run.explain().contains("dynamic_filters="), "{}", run.explain());
    assert_eq!((run.metric_of("BwdScanExec", "output_rows"), run.metric("device_rows")), (1000, 20_000));
}
