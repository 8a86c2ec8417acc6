//! Columns of many distinct strings, against stock.

use datafusion::prelude::SessionContext;

use crate::support::*;

/// In no order, with NULLs. `other` equals `s` in a third of the rows.
fn rows(prefix: &str, count: usize, data_type: &str) -> String {
    let string = |number: &str| format!("arrow_cast(concat('{prefix}', {number} * 7919 % 20011), '{data_type}')");
    let [own, other, few] = ["value", "(value + value % 3)", "(value % 17)"].map(string);
    let columns = format!("CASE WHEN value % 100 > 0 THEN {own} END AS s, {other} AS other, {few} AS few");
    format!("SELECT value AS id, {columns} FROM range({count})")
}

async fn compare(ours: &SessionContext, stock: &SessionContext) {
    for query in [
        "SELECT count(*), sum(id) FROM t WHERE s < 'm15'",
        "SELECT count(*), sum(id) FROM t WHERE NOT (s >= 'm15' AND s LIKE '%1%')",
        "SELECT count(*), sum(id) FROM t WHERE coalesce(s, 'm7') IN ('m7', 'm70')",
        "SELECT count(*), sum(id) FROM t WHERE concat(s, '') <> 'm7'",
        "SELECT count(*), sum(id) FROM t WHERE s = other",
        "SELECT count(*), sum(id) FROM t WHERE s < other",
        "SELECT count(*), sum(id) FROM t WHERE s >= few",
        "SELECT count(*), sum(id) FROM t WHERE few > s",
        "SELECT count(*), sum(id) FROM t WHERE few = s",
        "SELECT id % 3, min(s), max(s) FROM t WHERE id > 5000 GROUP BY 1 ORDER BY 1",
        "SELECT s, count(*) FROM t GROUP BY 1 ORDER BY 1",
        "SELECT s FROM t WHERE id > 5000 ORDER BY s LIMIT 5",
        "SELECT s FROM t WHERE s > 'm15' ORDER BY s LIMIT 3",
        "SELECT s FROM t WHERE s < 'm15' ORDER BY s DESC LIMIT 3",
        "SELECT s FROM t WHERE s < 'm15' OR s IS NULL ORDER BY s DESC LIMIT 3",
        "SELECT s FROM t WHERE s IN ('m7', 'm70', 'm700') OR s IS NULL ORDER BY s LIMIT 20",
        "SELECT s FROM t WHERE s IN ('m7', 'm70', 'm700') ORDER BY s LIMIT 20",
        "SELECT s, other FROM t WHERE s <> 'm1' AND id < 20000 ORDER BY s NULLS FIRST, other LIMIT 4",
        "SELECT s FROM t WHERE id > 23600 ORDER BY s DESC LIMIT 9",
    ] {
        let found = run(ours, query).await;
        assert_eq!(found.text(), text(stock, query).await, "{query}");
        assert!(found.metric("device_rows") > 0, "{query}");
        assert!(found.has("BwdAggregateExec") || found.has("BwdTopKExec"), "{}", found.explain());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn many_strings_keep_their_order_as_more_arrive() {
    for data_type in ["Utf8", "Utf8View"] {
        let (ours, stock) = (session(on_device()), stock());
        let create = format!("CREATE TABLE t AS {}", rows("m", 24_000, data_type));
        text(&ours, &format!("{create}; SELECT * FROM bwd_decompose('t')")).await;
        text(&stock, &create).await;
        compare(&ours, &stock).await;
        for change in [
            format!("INSERT INTO t {} UNION ALL {}", rows("z", 6000, data_type), rows("a", 6000, data_type)),
            // The first strings of the dictionary are then in no row.
            "DELETE FROM t WHERE id < 3000 OR s IS NULL".into(),
        ] {
            assert_eq!(text(&ours, &change).await, text(&stock, &change).await);
            compare(&ours, &stock).await;
        }
    }
}

/// Our session and stock's, each with a table whose `s` and `n` have 3,001 values.
async fn with_many_values(rows: usize) -> (SessionContext, SessionContext) {
    let (ours, stock) = (session(on_cpu()), stock());
    let columns = "value AS id, concat('m', value * 7919 % 3001) AS s, value * 7919 % 3001 AS n";
    let create = format!("CREATE TABLE t AS SELECT {columns} FROM range({rows})");
    text(&ours, &format!("{create}; SELECT * FROM bwd_decompose('t')")).await;
    text(&stock, &create).await;
    (ours, stock)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_function_of_many_values_is_tabulated_only_for_many_rows() {
    let (ours, stock) = with_many_values(200_000).await;
    for rows in [100, 200_000] {
        for query in [
            format!("SELECT substr(s, 3), count(*) FROM t WHERE id < {rows} GROUP BY 1 ORDER BY 1"),
            format!("SELECT min(substr(s, 3)), max(substr(s, 3)) FROM t WHERE id < {rows}"),
            format!("SELECT gcd(n, 50), count(*) FROM t WHERE id < {rows} GROUP BY 1 ORDER BY 1"),
            format!("SELECT sum(gcd(n, 50)) FROM t WHERE id < {rows}"),
        ] {
            let found = run(&ours, &query).await;
            assert_eq!(found.text(), text(&stock, &query).await, "{query}");
            assert_eq!(found.has("BwdAggregateExec"), rows > 100, "{}", found.explain());
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_filter_on_many_strings_tests_the_rows_where_those_are_fewer() {
    let (ours, stock) = with_many_values(50_000).await;
    for (filter, on_rows) in [
        ("s LIKE '%12%' AND id < 900", true),
        ("s LIKE '%12%' AND id < 9000", false),
        ("s > 'm2' AND id < 900", false),
        ("s IN ('m1', 'm2') AND id < 900", false),
        ("(s LIKE '%12%' OR n = 4) AND id < 900", true),
    ] {
        let query = format!("SELECT count(*), sum(id) FROM t WHERE {filter}");
        let found = run(&ours, &query).await;
        assert_eq!(found.text(), text(&stock, &query).await, "{query}");
        assert_eq!(found.explain().contains("left_to_stock"), on_rows, "{}", found.explain());
    }
}
