//! Doubles with few decimal places, which are held by their digits, against stock.

use datafusion::prelude::SessionContext;

use crate::support::*;

const TABLE: &str = "
    CREATE TABLE t AS SELECT value AS id, value % 4 AS k, nullif(value * 7919 % 2001 - 700, 55) / 100.0 AS price,
        nullif(value % 51, 7) / 10.0 AS stars, value % 77 / 7.0 AS sevenths FROM range(200000);
    CREATE TABLE d AS SELECT value AS key, value * 125 / 100.0 AS rate FROM range(4)";

async fn width(context: &SessionContext, column: &str) -> u64 {
    number(context, &format!("SELECT width FROM bwd_columns() WHERE column_name = '{column}'")).await
}

#[tokio::test(flavor = "multi_thread")]
async fn they_are_narrow_and_run_on_codes() {
    let [stock, device] = [stock(), session(on_device())];
    text(&stock, TABLE).await;
    text(&device, &format!("{TABLE}; SELECT * FROM bwd_decompose('t')")).await;
    assert_eq!((width(&device, "price").await, width(&device, "stars").await), (11, 6));
    for query in [
        "count(*) FROM t WHERE price BETWEEN -0.0 AND 1.005 OR price IN (-6.99, 2.675, 13, -0.0, 'NaN'::DOUBLE)",
        "count(*) FROM t WHERE price > 0.1 + 0.2 AND price < 'inf'::DOUBLE AND stars <> 4.9 AND stars >= 1e-300",
        "count(*) FROM t WHERE price = stars OR price > stars AND stars > 4",
        "count(*), sum(id) FROM t WHERE price < sevenths AND sevenths <> stars",
        "count(*) FROM t WHERE CAST(price AS REAL) <= CAST(0.1 AS REAL) AND price * 1.1 > -3",
        "round(sum(price), 6), round(avg(stars), 9), min(price), max(stars), min(-price), round(sum(price * stars), 5) FROM t",
        "stars, count(*), max(price) FROM t GROUP BY stars ORDER BY stars",
        "floor(price / 3) AS band, count(*) FROM t GROUP BY band ORDER BY band",
        "round(price) AS zero_has_two_signs, count(*) FROM t GROUP BY 1 ORDER BY 1",
        "min(round(price)), max(ceil(price - 1)), min(abs(price)), round(sum(abs(price)), 6) FROM t WHERE price > -0.4 AND price < 0.9",
        "round(sevenths - 5, 1), count(*) FROM t GROUP BY 1 ORDER BY 1",
        "CAST(sevenths - price AS INT), sum(floor(sevenths * 1e9)), sum(round(id * sevenths, -2)) FROM t GROUP BY 1 ORDER BY 1",
        "max(sqrt(price * price + sevenths)), round(sum(sqrt(sevenths)), 5), min(round(sevenths * 3.5)) FROM t",
        "median(price), percentile_cont(stars, 0.37), count(DISTINCT price), round(stddev(price), 9) FROM t GROUP BY k ORDER BY k",
        "round(sum(round(price, 1)), 6), round(avg(sqrt(stars)), 9), max(exp(price)), round(sum(ln(k + 1)), 5) FROM t",
    ] {
        let query = format!("SELECT {query}");
        let found = run(&device, &query).await;
        assert_eq!(found.text(), text(&stock, &query).await, "{query}\n{}", found.explain());
        assert!(found.has("BwdAggregateExec") && found.metric("device_rows") > 0, "{query}\n{}", found.explain());
    }
    for query in [
        "k, count(DISTINCT round(price)), count(*), median(ceil(price - 3)) FROM t GROUP BY k ORDER BY k",
        "count(*), round(sum(price * rate), 5) FROM t JOIN d ON k = key WHERE stars < rate",
        "price, stars FROM t ORDER BY price DESC, id LIMIT 9",
    ] {
        let query = format!("SELECT {query}");
        assert_eq!(text(&device, &query).await, text(&stock, &query).await, "{query}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn later_rows_may_have_more_places_or_none() {
    let everything = "SELECT count(*), sum(CASE WHEN price < 0.005 THEN id END), min(price), max(price) FROM t";
    for (added, is_narrow) in
        [("0.00001", true), ("0", true), ("NULL", true), ("-0.0", false), ("1 / 3.0", false), ("1e14", false)]
    {
        let [stock, device] = [stock(), session(on_device())];
        text(&stock, TABLE).await;
        text(&device, &format!("{TABLE}; SELECT * FROM bwd_decompose('t')")).await;
        for context in [&stock, &device] {
            text(context, &format!("INSERT INTO t VALUES (200000, 0, {added}, 0, 0)")).await;
        }
        assert_eq!((width(&device, "price").await < 32, width(&device, "stars").await), (is_narrow, 6), "{added}");
        let found = run(&device, everything).await;
        assert_eq!((found.text(), found.metric("device_rows")), (text(&stock, everything).await, 200_001), "{added}");
        let some = "SELECT * FROM t WHERE id < 50 OR id > 199950 ORDER BY id";
        assert_eq!(text(&device, some).await, text(&stock, some).await, "{added}");
        text(&device, "DELETE FROM t WHERE id >= 199999").await;
        assert_eq!(width(&device, "price").await, 11, "{added}");
    }
}

/// The odd value comes in the first segment's last batch, and then in a later segment.
#[tokio::test(flavor = "multi_thread")]
async fn one_odd_value_late_in_a_load_loses_nothing() {
    for rows in [20_000, (1 << 22) + 300_000] {
        let context = session(on_cpu());
        let value = format!("CASE WHEN id = {rows} - 1 THEN 'NaN'::DOUBLE ELSE id % 1000 / 10.0 END");
        text(&context, &format!("CREATE TABLE t AS SELECT id, {value} AS x FROM range({rows}) AS r(id)")).await;
        text(&context, "SELECT * FROM bwd_decompose('t')").await;
        assert!(width(&context, "x").await > 32);
        assert_eq!(number(&context, &format!("SELECT count(*) FROM t WHERE x = {value}")).await, rows);
        assert_eq!(number(&context, "SELECT max(id) FROM t WHERE x > 99.9").await, rows - 1);
    }
}

#[tokio::test]
async fn a_failed_insert_leaves_the_places() {
    let context = session(on_cpu());
    text(&context, "CREATE TABLE t AS SELECT value % 100 / 10.0 AS x FROM range(200000)").await;
    text(&context, "SELECT * FROM bwd_decompose('t'); SET datafusion.runtime.memory_limit = '1M'").await;
    assert_fails(&context, "INSERT INTO t VALUES (1 / 3.0)", "Resources exhausted").await;
    text(&context, "INSERT INTO t VALUES (0.5)").await;
    assert_eq!((width(&context, "x").await, number(&context, "SELECT count(*) FROM t WHERE x = 0.5").await), (7, 2001));
}

/// These doubles lie off their decimals by a hundredth of their spread.
#[tokio::test]
async fn differences_of_long_decimals_are_those_of_their_doubles() {
    let (stock, context) = (stock(), session(on_cpu()));
    let table = "CREATE TABLE t AS SELECT (100000000000000 + value % 10) / 100.0 AS x,
        CASE value WHEN 0 THEN 1000000000000.01 WHEN 1 THEN -1e12 END AS y FROM range(1000)";
    text(&stock, table).await;
    text(&context, &format!("{table}; SELECT * FROM bwd_decompose('t')")).await;
    let expected = text(&stock, "SELECT round(var(x - 1e12), 12), sum(y) FROM t").await;
    let found = run(&context, "SELECT round(var(x), 12), sum(y) FROM t").await;
    assert_eq!((found.text(), found.has("BwdAggregateExec")), (expected, true));
}
