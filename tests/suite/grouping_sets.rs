//! `ROLLUP`, `CUBE` and `GROUPING SETS`, against stock.

use crate::support::*;

const TABLES: &str = "
    CREATE TABLE t AS SELECT value AS id, value % 3 AS k, nullif(value % 4, 0) AS n, value % 50 / 4.0 AS f,
        arrow_cast(concat('s', value % 5), 'Dictionary(Int32, Utf8)') AS s,
        CAST(value * 7919 % 1009 / 8.0 AS DECIMAL(9, 3)) AS m FROM range(20000);
    CREATE TABLE d AS SELECT value AS key, concat('name ', value % 2) AS name FROM range(3);
    CREATE TABLE twice AS SELECT value % 600 AS key, value AS weight FROM range(602)";

#[tokio::test(flavor = "multi_thread")]
async fn they_equal_stocks_and_take_one_pass() {
    let [stock, device] = [stock(), session(preferring_device())];
    text(&stock, TABLES).await;
    text(&device, &format!("{TABLES}; SELECT * FROM bwd_decompose('t', 'id=6')")).await;
    let all = "count(*), count(n), sum(m), avg(m), avg(f), min(s), max(f) FILTER (WHERE k = 1), round(var(m), 5), bool_or(n > 2)";
    for (columns, tables, sets, on_codes) in [
        (&*format!("k, n, grouping(k, n), {all}"), "t", "ROLLUP (k, n)", true),
        ("s, n, f, sum(id)", "t", "CUBE (s, n, f)", true),
        ("k, n, sum(id)", "t", "GROUPING SETS ((k), (), (n), (k), ())", true),
        ("k, id % 2, sum(id)", "t", "k, ROLLUP (id % 2)", true),
        ("count(*), min(m)", "t", "GROUPING SETS (())", true),
        ("name, n, sum(m)", "t JOIN d ON k = key", "ROLLUP (name, n)", true),
        ("n, sum(weight)", "t JOIN twice ON k = key", "ROLLUP (n)", true),
        ("k, median(m)", "t", "ROLLUP (k)", false),
        ("count(*)", "t", "ROLLUP (id)", false),
    ] {
        for filter in ["id > 5", "id < 0 OR m > 500"] {
            let query = format!("SELECT {columns} FROM {tables} WHERE {filter} GROUP BY {sets}");
            let (found, expected) = (run(&device, &query).await, run(&stock, &query).await);
            let [ours, theirs] = [&found, &expected].map(|run| {
                let mut rows = cells(&run.batches);
                rows.sort();
                rows
            });
            assert_eq!(ours, theirs, "{query}\n{}", found.explain());
            if filter == "id > 5" {
                assert_eq!(found.has("BwdGroupingSetsExec"), on_codes, "{query}\n{}", found.explain());
                assert!(found.metric("device_rows") >= 20_000, "{query}\n{}", found.explain());
            }
        }
    }
}
