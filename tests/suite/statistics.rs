//! Moments, logarithms, percentiles, estimates of distinct values and truth aggregates, against stock.

use crate::support::*;

const TABLE: &str = "
    CREATE TABLE t AS SELECT value AS id, CAST(value * 7919 % 1009 - 400 AS INT) AS a, nullif(value % 9, 0) AS n,
        CAST(value * value % 1000 / 8.0 AS DECIMAL(9, 3)) AS m, value % 77 / 3.0 AS f, concat('s', value % 300) AS s,
        value % 4 AS k, value * 2654435761 % 4294967291 AS wide FROM range(100000);
    CREATE TABLE d AS SELECT value AS key, value % 7 * 3 AS weight FROM range(500)";

#[tokio::test(flavor = "multi_thread")]
async fn they_equal_stocks_and_run_on_codes() {
    let [stock, cpu, device] = [stock(), session(on_cpu()), session(on_device())];
    text(&stock, TABLE).await;
    for context in [&cpu, &device] {
        text(context, &format!("{TABLE}; SELECT * FROM bwd_decompose('t', 'id=9')")).await;
    }
    for (aggregates, on_codes) in [
        ("round(var(a), 5), round(stddev_pop(m), 6), round(stddev(5 - 2 * n), 6), round(var_pop(wide) / 1e12)", true),
        ("median(a), median(m) FILTER (WHERE n > 4), median(n)", true),
        ("percentile_cont(a, 0.999), percentile_cont(0.123) WITHIN GROUP (ORDER BY n DESC)", true),
        ("approx_distinct(a), approx_distinct(upper(s)), sum(DISTINCT n), count(DISTINCT a)", true),
        ("bool_or(n > 7), bool_and(n > 0), bool_and(a < 608), bool_or(s = 'none')", true),
        ("round(stddev(f), 6), round(var(f), 5), round(avg(f), 6), round(var_pop(f * f), 3)", true),
        ("round(stddev(f / (a + 0.5)), 5)", false),
        (
            "round(stddev(k * 5000 - f) FILTER (WHERE n > 2), 5), round(var(wide * 3 + id) / 1e13), round(var(a), 5)",
            true,
        ),
        ("round(covar(a, m), 5), round(covar_pop(n, 5 - a), 5), round(corr(wide, -n), 9), round(corr(a, a), 9)", true),
        ("round(covar(f, a), 5), round(corr(k * 5000 - f, n) FILTER (WHERE a > 0), 6), round(var(f), 5)", true),
        ("regr_count(a, n), round(regr_slope(f, a), 9), round(regr_intercept(m, n), 6), round(regr_r2(a, f), 9)", true),
        ("round(regr_avgx(a, f), 6), round(regr_avgy(a, n), 6), round(regr_sxx(a, m)), round(regr_syy(f, a))", true),
        ("corr(k * 0, a), covar(k * 0, -f), regr_slope(a, k * 0), regr_sxy(-a, k * 0)", true),
        ("round(corr(a, f / (a + 0.5)), 5)", false),
        ("round(sum(ln(wide + 1)), 5), round(avg(f * log2(f + id + 1)), 6), round(sum(exp(a / (f + 600))), 5)", true),
        ("median(f)", false),
        ("median(wide)", false),
        ("median(-a)", false),
    ] {
        // All rows; groups of a few, of one and of NULLs alone; and no rows.
        for (index, rest) in
            ["id > 5 GROUP BY k ORDER BY k", "id < 7 GROUP BY k ORDER BY k", "id >= 0", "id = 9", "id < 0"]
                .into_iter()
                .enumerate()
        {
            let query = format!("SELECT {aggregates} FROM t WHERE {rest}");
            let (found, expected) = (run(&cpu, &query).await, text(&stock, &query).await);
            assert_eq!(found.text(), expected, "{query}\n{}", found.explain());
            assert_eq!(found.has("BwdAggregateExec"), on_codes, "{query}\n{}", found.explain());
            if index == 0 {
                let found = run(&device, &query).await;
                assert!(found.text() == expected && found.metric("device_rows") > 0, "{query}\n{}", found.explain());
            }
        }
    }
    let query = "SELECT median(weight), round(var(weight + a), 5), bool_or(weight = 18) FROM t JOIN d ON a = key";
    let found = run(&cpu, query).await;
    assert_eq!((found.text(), found.has("HashJoinExec")), (text(&stock, query).await, false));
    assert!(!found.explain().contains("stock_joins"), "{}", found.explain());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_correlation_has_the_state_that_stocks_final_aggregate_merges() {
    let [stock, cpu] = [stock(), session(on_cpu())];
    text(&stock, TABLE).await;
    text(&cpu, &format!("{TABLE}; SELECT * FROM bwd_decompose('t')")).await;
    for (rest, on_codes) in [
        ("GROUP BY ROLLUP (k) ORDER BY k", true),
        ("GROUP BY GROUPING SETS (())", false),
        ("JOIN d ON k = weight", false),
        ("JOIN d ON k = weight GROUP BY key % 2 ORDER BY key % 2", true),
    ] {
        let columns = "round(corr(a, n), 7), corr(a, k / 4 + 7), round(covar(a, f), 5), round(regr_slope(a, n), 7)";
        let query = format!("SELECT {columns} FROM t {rest}");
        let found = run(&cpu, &query).await;
        let expected = (text(&stock, &query).await, on_codes);
        assert_eq!((found.text(), found.has("BwdAggregateExec")), expected, "{query}\n{}", found.explain());
    }
}

#[tokio::test]
async fn constants_outliers_and_tiny_floats_keep_their_moments() {
    let context = session(on_cpu());
    let table = "CREATE TABLE t AS SELECT value AS v, value % 3 AS k, 0.1 AS constant, value * 1e-170 AS tiny,
        CASE WHEN value = 0 THEN -4000000000 ELSE value / 999 END AS outlier FROM range(1001)";
    text(&context, &format!("{table}; SELECT * FROM bwd_decompose('t')")).await;
    for (query, expected) in [
        ("regr_slope(v, constant) FROM t GROUP BY ROLLUP (k) ORDER BY k DESC LIMIT 1", "NULL"),
        ("round(regr_avgx(v, outlier), 12) FROM t WHERE v > 0", "0.002"),
        ("round(regr_slope(tiny, v) * 1e170, 9) FROM t", "1.0"),
    ] {
        assert_eq!(text(&context, &format!("SELECT {query}")).await, expected, "{query}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn float_sums_lose_nothing_where_work_items_meet() {
    let context = session(on_device());
    // Eighths sum exactly in any order.
    let sums = |key: &str| format!("SELECT sum(x * x) FROM (SELECT sum(a / 8.0 * n) AS x FROM t GROUP BY {key})");
    let keys = ["k", "CASE WHEN a < 500 THEN 0 ELSE id % 100 END", "CASE WHEN a < 500 THEN 0 ELSE id % 20000 END"];
    text(&context, TABLE).await;
    let mut expected = Vec::new();
    for key in keys {
        expected.push(text(&context, &sums(key)).await);
    }
    text(&context, "SELECT * FROM bwd_decompose('t')").await;
    for (key, expected) in keys.into_iter().zip(expected) {
        let found = run(&context, &sums(key)).await;
        assert_eq!((found.text(), found.metric("device_rows")), (expected, 100_000), "{key}\n{}", found.explain());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_device_computes_a_logarithm_only_to_sum_it() {
    let [stock, device] = [stock(), session(on_device())];
    text(&stock, TABLE).await;
    text(&device, &format!("{TABLE}; SELECT * FROM bwd_decompose('t')")).await;
    for (query, on_device) in [
        ("round(sum(log10(wide + 1) / 3), 5) FROM t", true),
        // NaN sorts by its sign.
        ("k, round(sum(ln(wide - k % 2 * 1e9 + k / 2)), 5) AS x FROM t GROUP BY k ORDER BY x, k", true),
        ("k, round(sum(log10(wide - k % 2 * 1e9)), 5) AS x FROM t GROUP BY k ORDER BY x, k", true),
        // Few values are looked up.
        ("max(ln(a + 401)), sum(floor(exp(n))) FROM t", true),
        ("max(ln(wide + 1)), min(exp(f - id / 1e3)) FROM t GROUP BY k ORDER BY k", false),
        ("floor(log10(wide + 1)), count(*) FROM t GROUP BY 1 ORDER BY 1", false),
        ("round(sum(log2(wide + 1) - 31), 5) FROM t", false),
    ] {
        let query = format!("SELECT {query}");
        let found = run(&device, &query).await;
        assert!(found.has("BwdAggregateExec"), "{query}\n{}", found.explain());
        let expected = (text(&stock, &query).await, on_device);
        assert_eq!((found.text(), found.metric("device_rows") > 0), expected, "{query}\n{}", found.explain());
    }
}

#[tokio::test]
async fn a_variance_keeps_its_digits_far_from_zero() {
    let context = session(on_cpu());
    let table = "CREATE TABLE t AS SELECT 4000000000000000 + value % 2 * 4000000000 + value % 4 AS x FROM range(10000)";
    text(&context, &format!("{table}; SELECT * FROM bwd_decompose('t')")).await;
    assert_eq!(text(&context, "SELECT var_pop(x) FROM t WHERE x % 2 = 1").await, "1.0");
}

#[tokio::test]
async fn floats_far_from_zero_take_a_second_pass() {
    let context = session(on_device());
    let table = "CREATE TABLE t AS SELECT value % 3 AS k, (value % 3 - 1) * 1e14 + value % 2 / 4.0 AS x,
        value % 3 * 0.1 AS constant FROM range(6000)";
    text(&context, &format!("{table}; SELECT * FROM bwd_decompose('t')")).await;
    for (query, expected, passes) in [
        ("stddev_pop(x), var(constant) FROM t GROUP BY k", "0.125 0.0; 0.125 0.0; 0.125 0.0", 2),
        ("round(stddev_pop(x) / 1e14, 9) FROM t", "0.816496581", 1),
        ("covar_pop(x, -x), corr(x, constant) FROM t GROUP BY k", "-0.015625 NULL; -0.015625 NULL; -0.015625 NULL", 2),
        ("stddev_pop(x) FILTER (WHERE k = 2) FROM t", "0.125", 2),
    ] {
        let found = run(&context, &format!("SELECT {query}")).await;
        assert_eq!((found.text().as_str(), found.metric("device_rows")), (expected, 6000 * passes), "{query}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_sample_spares_the_second_pass_unless_it_misses_a_group() {
    const ROWS: usize = 2_400_000;
    let context = session(on_device());
    let rare = "CASE WHEN value BETWEEN 1000 AND 1003 THEN 3 ELSE value % 3 END";
    let table =
        format!("SELECT k, k * 1e14 + value % 2 / 4.0 AS x FROM (SELECT value, {rare} AS k FROM range({ROWS}))");
    let one_partition = "SET datafusion.execution.target_partitions = 1";
    text(&context, &format!("{one_partition}; CREATE TABLE t AS {table}; SELECT * FROM bwd_decompose('t')")).await;
    for (filter, groups, passes) in [("k < 3", 3, 1), ("true", 4, 2)] {
        // The sum has the nodes of the variance's own.
        let columns = "round(stddev_pop(x), 6), round(sum(x - 0.0) / count(*) / 1e14, 6)";
        let found = run(&context, &format!("SELECT {columns} FROM t WHERE {filter} GROUP BY k ORDER BY k")).await;
        assert_eq!(found.text(), Vec::from_iter((0..groups).map(|k| format!("0.125 {k}.0"))).join("; "));
        assert_eq!(found.metric("device_rows"), passes * ROWS + 30 * 512, "{filter}");
    }
}
