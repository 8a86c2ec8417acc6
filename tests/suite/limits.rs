//! Very large predicates, and what EXPLAIN and `bwd.require_device` say.

use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::prelude::*;

use crate::support::*;

/// DataFusion's own passes recurse once for each term, with large frames in a debug build.
fn on_large_stack(test: impl Future<Output = ()> + Send + 'static) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    std::thread::Builder::new().stack_size(1 << 30).spawn(move || runtime.block_on(test)).unwrap().join().unwrap();
}

async fn spread(settings: datafusion_bwd::Settings) -> SessionContext {
    let context = session(settings);
    text(&context, &format!("{}; SELECT * FROM bwd_decompose('t', 'a=12')", create_spread("t", 20_000))).await;
    context
}

#[test]
fn ten_thousand_terms() {
    on_large_stack(async {
        let context = spread(on_device()).await;
        let list: Vec<_> = (0..10_000).map(|term| (3 * term).to_string()).collect();
        let run_in = run(&context, &format!("SELECT count(*) FROM t WHERE id IN ({})", list.join(", "))).await;
        assert_eq!((run_in.text(), run_in.metric("device_rows")), ("6667".into(), 20_000));

        let terms: Vec<_> = (0..5000).map(|term| format!("(id = {} AND a >= {})", 2 * term, term % 2)).collect();
        let run = run(&context, &format!("SELECT count(*) FROM t WHERE {}", terms.join(" OR "))).await;
        assert_eq!((run.text(), run.metric("device_rows")), ("5000".into(), 20_000));
    });
}

#[test]
fn deep_nesting_runs_on_a_device_up_to_a_limit_and_on_stock_beyond() {
    on_large_stack(async {
        let (context, reference) = (spread(preferring_device()).await, stock());
        text(&reference, &create_spread("t", 20_000)).await;
        for (depth, translated) in [(15, true), (200, false)] {
            let nest = |inner: Expr, level: i32| match level % 2 {
                0 => inner.or(col("a").lt(lit(100_003 + level * 1000))),
                _ => inner.and(col("b").gt(lit(300_007 - level * 1000))),
            };
            let filter = (0..depth).fold(col("id").gt(lit(9000i64)), nest);
            let rows = async |context: &SessionContext| {
                Run::of(context.table("t").await.unwrap().filter(filter.clone()).unwrap()).await.unwrap()
            };
            let ours = rows(&context).await;
            assert_eq!(cells(&ours.batches).len(), cells(&rows(&reference).await.batches).len());
            assert_eq!(ours.explain().contains("nested too deeply"), !translated, "{}", ours.explain());
        }
    });
}

#[tokio::test]
async fn explain_says_what_runs_where() {
    let context = spread(preferring_device()).await;
    let device = text(&context, "SELECT name FROM bwd_devices() WHERE in_use ORDER BY kind DESC LIMIT 1").await;
    let plan =
        text(&context, "EXPLAIN ANALYZE SELECT b FROM t WHERE a < 100001 AND a % 7 = b % 7 AND gcd(a, b) > 1").await;
    for part in [
        "BwdScanExec",
        &device,
        "filter=[a < 100001]",
        "computed_on_cpu=[",
        "left_to_stock=[gcd",
        "no arithmetic on decomposed columns",
        "device_rows=20",
        "refined_rows=",
        "bytes_copied=",
        "device_time=",
        "copy_time=",
        "refine_time=",
        "output_time=",
    ] {
        assert!(plan.contains(part), "{part} is not in {plan}");
    }
    assert!(text(&context, "EXPLAIN SELECT bit_xor(a) FROM t").await.contains("bit_xor is not computed on codes"));
    assert!(
        text(&context, "SET bwd.min_device_rows = 20001; EXPLAIN SELECT b FROM t WHERE a < 9")
            .await
            .contains("CPU (the scan has too few rows for bwd.min_device_rows")
    );
}

#[tokio::test]
async fn require_device_says_why_not() {
    let (context, query) = (spread(on_device()).await, "SELECT count(*) FROM t WHERE a < 100001");
    assert_fails(&context, "SELECT id FROM t WHERE gcd(a, b) > 1", "is left to stock, as it is no arithmetic").await;
    assert_fails(&context, "SELECT id FROM t WHERE a % 7 = b % 7", "is computed on the CPU").await;
    for (setting, why) in [
        ("min_device_rows = 20001", "bwd.min_device_rows"),
        ("devices = 'no such'", "no device's name contains 'no such'"),
        ("devices = 'none'", "bwd.devices is 'none'"),
    ] {
        text(&context, &format!("SET bwd.{setting}")).await;
        assert_fails(&context, query, why).await;
    }
    assert_eq!(number(&context, "SELECT count(*) FROM t").await, 20_000);
}

#[tokio::test]
async fn tables_are_charged_to_the_memory_pool() {
    let runtime = RuntimeEnvBuilder::new().with_memory_limit(2 << 20, 1.0).build_arc().unwrap();
    let context = SessionContext::new_with_config_rt(
        SessionConfig::new().with_option_extension(on_cpu()).with_target_partitions(1),
        runtime.clone(),
    );
    datafusion_bwd::enable(&context);
    text(
        &context,
        &format!(
            "{}; {}; SELECT * FROM bwd_decompose('small')",
            create_spread("small", 100_000),
            create_spread("large", 400_000)
        ),
    )
    .await;
    assert_eq!(
        runtime.memory_pool.reserved() as u64,
        number(&context, "SELECT sum(host_bytes) FROM bwd_columns()").await
    );
    assert_fails(&context, "SELECT * FROM bwd_decompose('large')", "Resources exhausted").await;
    assert_fails(&context, "INSERT INTO small SELECT * FROM large", "Resources exhausted").await;
    assert_eq!(
        text(&context, "SELECT (SELECT count(*) FROM large WHERE id >= 0) AS l, (SELECT count(*) FROM small)").await,
        "400000 100000"
    );
    text(&context, "DROP TABLE small").await;
    assert_eq!(runtime.memory_pool.reserved(), 0);
}

#[tokio::test]
async fn any_function_of_a_column_with_few_values_runs_on_codes() {
    let context = session(on_device());
    let create = "CREATE TABLE t AS SELECT nullif(value % 50, 3) AS few FROM range(20000)";
    text(&context, &format!("{create}; SELECT * FROM bwd_decompose('t')")).await;
    let run = run(&context, "SELECT count(*) FROM t WHERE coalesce(few * few, 1) % 7 = 1").await;
    assert_eq!((run.text().as_str(), run.metric("device_rows")), ("6000", 20_000));
    assert!(!run.explain().contains("left_to_stock"), "{}", run.explain());
}
