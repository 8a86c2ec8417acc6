//! Comparisons with scalar subqueries, against stock.

use std::sync::Arc;

use datafusion::physical_plan::collect;
use datafusion::physical_plan::execution_plan::reset_plan_states;
use datafusion::prelude::SessionContext;

use crate::support::*;

const TABLES: &str = "
    CREATE TABLE t AS SELECT value AS id, CAST(value * 7919 % 10007 AS INT) AS a, nullif(value % 9, 0) AS n,
        CAST(value % 1000 / 8.0 AS DECIMAL(9, 3)) AS m, CAST(value % 77 AS REAL) AS r, concat('s', value % 300) AS s,
        to_timestamp_seconds(value * 60) AS ts FROM range(150000);
    CREATE TABLE d AS SELECT value * 19 AS k, value % 3 AS kind FROM range(1000)";

async fn sessions() -> [SessionContext; 3] {
    let sessions = [stock(), session(on_cpu()), session(preferring_device())];
    for (index, context) in sessions.iter().enumerate() {
        text(context, TABLES).await;
        if index > 0 {
            text(context, "SELECT * FROM bwd_decompose('t', 'a=8')").await;
        }
    }
    sessions
}

#[tokio::test(flavor = "multi_thread")]
async fn a_comparison_with_a_subquery_runs_on_codes() {
    let [stock, cpu, device] = sessions().await;
    for (filter, on_codes) in [
        ("a > (SELECT avg(a) FROM t)", true),
        ("(SELECT avg(m) FROM t) >= m AND id % 5 = 1", true),
        ("ts > (SELECT max(ts) FROM t) - INTERVAL '3 days'", true),
        ("a BETWEEN (SELECT min(k) + 9 FROM d) AND (SELECT count(*) FROM d)", true),
        ("s = (SELECT max(s) FROM t) AND n <> (SELECT max(kind) FROM d)", true),
        ("upper(s) < (SELECT upper(max(s)) FROM t WHERE id < 50)", false),
        ("n > (SELECT k FROM d WHERE k < 0)", true),
        ("a < (SELECT CAST('NaN' AS DOUBLE) + max(k) FROM d)", true),
        ("a > 9000 / (SELECT max(kind) FROM d)", true),
        ("(SELECT max(k) FROM d) < 0 AND a > 1 / (SELECT min(k) FROM d)", false),
        ("(a > 9 OR id < 5) = (SELECT max(k) > 0 FROM d)", false),
        ("a > (SELECT avg(a) FROM t WHERE a > (SELECT avg(a) FROM t))", true),
        ("a > (SELECT avg(a) FROM t) AND gcd(a, id) > (SELECT max(kind) FROM d)", false),
        ("a = (SELECT max(a) FROM t) OR id < 4", false),
    ] {
        for query in [
            "SELECT count(*), sum(id) FROM t WHERE @",
            "SELECT max(a) FROM t WHERE @",
            "SELECT id, r FROM t WHERE @ ORDER BY a DESC, id LIMIT 7",
            "SELECT kind, sum(id) FROM t JOIN d ON id = k WHERE @ GROUP BY kind ORDER BY kind",
            "SELECT count(*), sum(u.id) FROM t u WHERE id IN (SELECT a FROM t WHERE @)",
        ] {
            let query = query.replace('@', filter);
            let expected = text(&stock, &query).await;
            for context in [&cpu, &device] {
                let found = run(context, &query).await;
                assert_eq!(found.text(), expected, "{query}\n{}", found.explain());
                let plan = found.explain();
                let is_stocks = plan.lines().any(|line| line.contains("FilterExec") && line.contains("subquery"));
                assert!(query.contains("JOIN") || is_stocks != on_codes, "{query}\n{plan}");
            }
        }
    }
    let found = run(&device, "SELECT count(*) FROM t WHERE a = (SELECT max(k) FROM d WHERE k < 5000)").await;
    assert_eq!((found.text().as_str(), found.metric("device_rows")), ("15", 150_000));
    assert_fails(&cpu, "SELECT count(*) FROM t WHERE a > 1 / (SELECT min(k) FROM d)", "Divide by zero").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn each_round_of_a_recursive_query_has_its_subquery() {
    let [stock, cpu, _] = sessions().await;
    let query = "WITH RECURSIVE c AS (SELECT 1 AS i UNION ALL SELECT i + 1 FROM c JOIN t ON id = i
        WHERE id < (SELECT max(k) FROM d WHERE k < 20)) SELECT count(*), sum(i) FROM c";
    assert_eq!(text(&cpu, query).await, text(&stock, query).await);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_plan_that_is_reset_takes_its_subquerys_new_value() {
    let [_, cpu, _] = sessions().await;
    let first = run(&cpu, "SELECT id FROM t WHERE id = (SELECT CAST(random() * 149999 AS BIGINT))").await;
    assert!(!first.has("FilterExec"), "{}", first.explain());
    let (mut plan, mut differs) = (Arc::clone(&first.plan), false);
    for _ in 0..3 {
        plan = reset_plan_states(plan).unwrap();
        differs |= cells(&collect(Arc::clone(&plan), cpu.task_ctx()).await.unwrap()) != cells(&first.batches);
    }
    assert!(differs);
}
