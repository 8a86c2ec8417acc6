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
    let (context, query) = (star().await, "SELECT count(*), sum(id) FROM t JOIN d ON id = kind");
    // Rows in memory are looked at during planning, and decomposed ones when the query runs.
    for sign in ["stock_aggregates=(the key kind is not unique)", "stock_joins=(the key kind is not unique)"] {
        let run = run(&context, query).await;
        assert_eq!((run.text().as_str(), run.metric("device_rows") >= 20_000), ("1000 999", true));
        assert!(run.explain().contains(sign), "{}", run.explain());
        text(&context, "SELECT * FROM bwd_decompose('d')").await;
    }
}

#[tokio::test]
async fn repeated_keys_that_match_nothing_are_no_obstacle() {
    let (context, unknown) = (star().await, "CREATE TABLE u AS SELECT greatest(value, -1) AS k FROM range(-9, 50)");
    text(&context, unknown).await;
    let run = run(&context, "SELECT count(*) FROM t JOIN u ON id = k").await;
    assert_eq!((run.text().as_str(), run.has("BwdJoinExec"), run.explain().contains("stock_")), ("50", true, false));
}

#[tokio::test]
async fn many_strings_are_not_numbered_for_few_rows() {
    let context = star().await;
    let names = "SELECT value AS k, concat('n', value) AS name, concat('n', value % 40) AS kind FROM range(5000)";
    text(&context, &format!("CREATE TABLE names AS {names}")).await;
    for (column, expected, is_stocks) in [("name", "n999", true), ("kind", "n9", false)] {
        let run = run(&context, &format!("SELECT max({column}) FROM t LEFT JOIN names ON id = k")).await;
        assert_eq!((run.text().as_str(), run.explain().contains("too many strings")), (expected, is_stocks));
    }
}

#[tokio::test]
async fn a_table_joined_with_itself_is_looked_up_by_its_unique_key() {
    let context = session(on_device());
    let create = "CREATE TABLE t AS SELECT value AS id, value / 3 AS parent, value % 7 AS k FROM range(21000)";
    text(&context, &format!("{create}; SELECT * FROM bwd_decompose('t')")).await;
    for on in ["a.id = b.parent", "a.parent = b.id"] {
        let run = run(&context, &format!("SELECT count(*), sum(a.k + b.k) FROM t a JOIN t b ON {on}")).await;
        assert_eq!(run.text(), "21000 126000");
        assert!(run.has("BwdJoinExec") && !run.explain().contains("stock_joins"), "{}", run.explain());
    }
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
    let run = run(&star().await, "SELECT bit_xor(id + kind) FROM d JOIN t ON id = k").await;
    assert!(run.has("BwdKeysExec") && run.explain().contains("dynamic_filters="), "{}", run.explain());
    assert_eq!((run.metric_of("BwdScanExec", "output_rows"), run.metric("device_rows")), (1000, 20_000));
}

#[tokio::test]
async fn a_small_scan_is_hashed_on_several_threads() {
    let context = star().await;
    let threshold = "SET datafusion.optimizer.hash_join_single_partition_threshold";
    text(&context, &format!("{threshold} = 0; {threshold}_rows = 0")).await;
    let run = run(&context, "SELECT bit_xor(id + kind), count(*) FROM d JOIN t ON id = k").await;
    assert!(
        run.text().ends_with(" 1000") && run.explain().contains("Hash([id@0], 4), input_partitions=2"),
        "{}",
        run.explain()
    );
}

#[tokio::test]
async fn a_join_hands_its_keys_down_to_an_aggregate() {
    let groups = "SELECT id, max(a) AS most FROM t GROUP BY id";
    let run = run(&star().await, &format!("SELECT count(most + kind) FROM d JOIN ({groups}) ON id = k")).await;
    assert_eq!((run.text().as_str(), run.metric_of("BwdAggregateExec", "output_rows")), ("1000", 1000));
}

const SNOWFLAKE: &str = "
    CREATE TABLE line AS SELECT value / 2 * 3 AS sale, value % 7 AS amount FROM range(600000);
    CREATE TABLE sale AS SELECT value * 7 % 200003 * 9 AS id, value % 5 AS urgency, value * 11 % 30000 AS buyer FROM range(200000);
    CREATE TABLE buyer AS SELECT value AS id, concat('land ', value % 40) AS land FROM range(29000)";

#[tokio::test(flavor = "multi_thread")]
async fn decomposed_dimensions_are_indexed_on_the_device() {
    let (ours, stock) = (session(on_device()), stock());
    let decompose = ["line", "sale", "buyer"].map(|table| format!("SELECT * FROM bwd_decompose('{table}')")).join(";");
    // This makes a second segment, so that each reaches half of the keys.
    let insert = "INSERT INTO line SELECT sale + 900000, amount FROM line";
    text(&ours, &format!("{SNOWFLAKE}; {decompose}; {insert}")).await;
    text(&stock, &format!("{SNOWFLAKE}; {insert}")).await;
    for query in [
        "SELECT land, sum(amount * buyer), count(*) FILTER (WHERE urgency < 2) FROM line JOIN sale ON sale = sale.id \
         JOIN buyer ON buyer = buyer.id WHERE land LIKE '%3' AND amount > urgency GROUP BY land ORDER BY land",
        "SELECT bit_xor(sale) FROM line WHERE sale IN (SELECT id FROM sale WHERE buyer NOT IN (SELECT id FROM buyer))",
        "SELECT count(*) FROM sale WHERE NOT EXISTS (SELECT 1 FROM line WHERE sale = id AND amount = 3)",
    ] {
        let run = run(&ours, query).await;
        assert_eq!(run.text(), text(&stock, query).await, "{query}");
        let is_on_the_host =
            ["CPU (", "stock_joins", "HashJoinExec", "detours"].map(|sign| run.explain().contains(sign));
        assert_eq!((is_on_the_host, run.has("BwdScanExec")), ([false; 4], false), "{}", run.explain());
    }
}

/// Keys are NULL, missing or unused on either side, and their strings are numbered differently.
const SHOPS: &str = "
    CREATE TABLE sale AS SELECT value AS id, value % 7 AS amount, nullif(value * 13 % 700, 130) AS shop,
        nullif(concat('c', value * 31 % 90), 'c44') AS code FROM range(30000);
    CREATE TABLE shop AS SELECT value + 100 AS id, nullif(value * 3, 141) AS sparse, nullif(value % 9, 4) AS size,
        nullif(concat('c', value % 120), 'c7') AS code, value / 4.0 AS rent FROM range(400);
    CREATE TABLE land AS SELECT arrow_cast(nullif(concat('c', 140 - value), 'c61'), 'Dictionary(Int32, Utf8)') AS code,
        arrow_cast(concat('c', value * 2), 'LargeUtf8') AS other, concat('zone ', value % 4) AS zone, value AS tax FROM range(100)";

/// Each query gives stock's rows, with and without decomposed dimensions. Returns the runs.
async fn on_shops(queries: &[&str]) -> Vec<Run> {
    let (ours, stock, mut runs) = (session(on_device()), stock(), Vec::new());
    text(&ours, SHOPS).await;
    text(&stock, SHOPS).await;
    for table in ["sale", "shop", "land"] {
        text(&ours, &format!("SELECT * FROM bwd_decompose('{table}')")).await;
        for query in queries {
            let run = run(&ours, query).await;
            assert_eq!(run.text(), text(&stock, query).await, "{query}");
            runs.push(run);
        }
    }
    runs
}

fn assert_looked_up(run: Run) {
    let is_stocks = run.has("BwdScanExec") || run.explain().contains("stock_joins");
    assert!(!is_stocks && run.metric("device_rows") >= 30_000, "{}", run.explain());
}

#[tokio::test(flavor = "multi_thread")]
async fn strings_are_keys_of_lookups() {
    let runs = on_shops(&[
        "SELECT zone, land.code, sum(amount * tax) FROM sale JOIN land ON sale.code = land.code GROUP BY 1, 2 ORDER BY 2",
        "SELECT sum(amount + tax) FROM sale JOIN land ON sale.code = other WHERE zone < 'zone 3'",
        "SELECT sum(id) FROM sale WHERE code IN (SELECT code FROM shop WHERE size = 2)",
        "SELECT sum(id) FROM sale WHERE code NOT IN (SELECT other FROM land)",
        "SELECT sum(id) FROM sale WHERE NOT EXISTS (SELECT 1 FROM land WHERE land.code = sale.code)",
        "SELECT zone, count(*) FROM sale JOIN shop ON shop = shop.id JOIN land ON shop.code = land.code GROUP BY 1 ORDER BY 1",
    ]);
    runs.await.into_iter().for_each(assert_looked_up);
}

#[tokio::test(flavor = "multi_thread")]
async fn stocks_join_hands_its_exact_strings_down_to_the_scan() {
    let query = "SELECT bit_xor(sale.id + size), count(*) FROM shop JOIN sale ON sale.code = shop.code WHERE size = 2";
    for run in on_shops(&[query]).await {
        let yielded = run.metric_of("BwdScanExec", "output_rows");
        assert!(run.has("BwdKeysExec") && yielded < 15_000, "{yielded} rows of {}", run.explain());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn outer_joins_are_lookups_that_may_miss() {
    let runs = on_shops(&[
        "SELECT size, count(*), count(s.id), sum(rent), min(s.code) FROM sale LEFT JOIN shop s ON shop = s.id GROUP BY 1 ORDER BY 1",
        "SELECT coalesce(s.code, 'none'), max(s.id + amount) FROM shop s RIGHT JOIN sale ON shop = sparse GROUP BY 1 ORDER BY 1",
        "SELECT sum(sale.id) FROM sale LEFT JOIN shop s ON shop = s.id WHERE s.id IS NULL",
        "SELECT count(*) FROM sale LEFT JOIN shop s ON shop = sparse WHERE size IS NULL OR size > amount",
        "SELECT count(*), sum(size) FROM sale LEFT JOIN shop s ON shop = s.id AND size = 2 AND rent > 80",
        "SELECT count(*), sum(size) FROM sale LEFT JOIN shop s ON shop = s.id AND s.code = 'c1234'",
        "SELECT zone, count(size), sum(tax) FROM sale LEFT JOIN shop s ON shop = s.id LEFT JOIN land ON s.code = land.code \
         GROUP BY 1 ORDER BY 1",
        "SELECT zone, count(size) FROM sale LEFT JOIN (shop s JOIN land ON s.code = land.code) ON shop = s.id GROUP BY 1 ORDER BY 1",
        "SELECT count(*), count(tax) FROM sale JOIN shop s ON shop = s.id LEFT JOIN land ON s.code = other \
         WHERE zone IS DISTINCT FROM 'zone 2'",
    ]);
    runs.await.into_iter().for_each(assert_looked_up);
}

#[tokio::test(flavor = "multi_thread")]
async fn what_an_outer_lookup_cannot_do_is_stocks() {
    let runs = on_shops(&[
        "SELECT count(*), sum(rent) FROM sale LEFT JOIN shop s ON shop = size",
        "SELECT count(*), sum(rent) FROM sale LEFT JOIN shop s ON shop = s.id WHERE NOT EXISTS (SELECT 1 FROM land WHERE tax = size * 20)",
        "SELECT count(*), sum(rent) FROM sale LEFT JOIN shop s ON shop = s.id WHERE NOT EXISTS (SELECT 1 FROM land WHERE other = s.code)",
        "SELECT count(*), sum(rent) FROM sale LEFT JOIN shop s ON shop = s.id AND amount > 3",
    ]);
    for run in runs.await {
        assert!(run.has("HashJoinExec") || run.explain().contains("stock_joins"), "{}", run.explain());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn stocks_join_gets_groups_where_they_are_few() {
    let runs = on_shops(&[
        "SELECT s.code, count(*), sum(amount), max(sale.code) FROM sale JOIN shop s ON shop / 100 = size GROUP BY 1 ORDER BY 1",
        "SELECT amount, size, count(*) FILTER (WHERE sale.id > 99), avg(sale.id) FROM sale JOIN shop s ON sale.code = s.code \
         GROUP BY 1, 2 ORDER BY 1, 2",
        "SELECT rent + 1 > 50, 7, min(shop), round(stddev(shop), 6) FROM shop s RIGHT JOIN sale ON amount = size GROUP BY 1, 2 ORDER BY 1",
        "SELECT count(*), sum(shop) FROM sale JOIN shop s ON amount = size + 100",
        "SELECT count(*), sum(shop) FROM sale JOIN shop s ON sale.code IS NOT DISTINCT FROM s.code",
    ]);
    for (index, run) in runs.await.iter().enumerate() {
        let yielded = run.metric_of("Bwd", "output_rows");
        assert!(yielded < 3000, "query {index} yields {yielded} rows in {}", run.explain());
    }
}

#[tokio::test]
async fn an_index_that_the_memory_pool_refuses_leaves_the_join_to_stock() {
    let context = session(on_device());
    let dimension = "CREATE TABLE d AS SELECT value * 200 AS k FROM range(50000); SELECT * FROM bwd_decompose('d')";
    let scanned = "CREATE TABLE t AS SELECT value * value * 10 + value % 2 AS id FROM range(1000); SELECT * FROM bwd_decompose('t')";
    text(&context, &format!("{dimension}; {scanned}; SET datafusion.runtime.memory_limit = '1M'")).await;
    let run = run(&context, "SELECT count(*) FROM t WHERE id IN (SELECT k FROM d)").await;
    assert_eq!(run.text(), "100");
    assert!(run.explain().contains("stock_joins="), "{}", run.explain());
}
