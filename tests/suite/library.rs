//! The library API without SQL, and what `enable` keeps of a session.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use datafusion::arrow::array::*;
use datafusion::arrow::compute::concat_batches;
use datafusion::arrow::datatypes::{DataType, Int32Type};
use datafusion::catalog::Session;
use datafusion::common::Result;
use datafusion::config::ConfigOptions;
use datafusion::execution::SessionStateBuilder;
use datafusion::execution::context::QueryPlanner;
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_planner::{DefaultPhysicalPlanner, PhysicalPlanner};
use datafusion::prelude::*;
use datafusion_bwd::{BwdTable, Settings, Split};
use rand::prelude::*;

use crate::generator::tables::Table;
use crate::support::*;

fn batch(columns: Vec<(&str, ArrayRef)>) -> RecordBatch {
    RecordBatch::try_from_iter(columns).unwrap()
}

async fn decompose(batches: &[RecordBatch], split: &str, settings: Settings) -> BwdTable {
    BwdTable::from_batches(batches[0].schema(), batches.to_vec(), &split.parse().unwrap(), settings).await.unwrap()
}

async fn in_session(batches: &[RecordBatch], split: &str) -> SessionContext {
    let context = session(on_device());
    context.register_table("t", Arc::new(decompose(batches, split, on_device()).await)).unwrap();
    context
}

#[tokio::test]
async fn every_type_comes_back_unchanged() {
    for seed in 0..150 {
        let table = Table::random(&mut StdRng::seed_from_u64(seed), 5000);
        let decomposed =
            BwdTable::from_batches(Arc::clone(&table.schema), table.loads.concat(), &Split::default(), on_cpu())
                .await
                .unwrap();
        let back = decomposed.to_batches().await.unwrap();
        assert!(back.iter().all(|batch| batch.schema() == table.schema));
        assert_eq!(cells(&back), cells(&table.loads.concat()), "seed {seed}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn every_width_at_every_split() {
    let mut rng = StdRng::seed_from_u64(1);
    for width in 0..=64 {
        let max = u64::MAX.unbounded_shr(64 - width);
        let mut values: Vec<_> = (0..700).map(|_| i64::MIN.wrapping_add_unsigned(rng.random_range(0..=max))).collect();
        values.extend([i64::MIN, i64::MIN.wrapping_add_unsigned(max.min(1)), i64::MIN.wrapping_add_unsigned(max)]);
        let table = decompose(&[batch(vec![("v", Arc::new(Int64Array::from(values.clone())))])], "", on_device()).await;
        for bits in 0..=width {
            table.set_split(&format!("v={bits}").parse().unwrap()).await.unwrap();
            assert_eq!(cells(&[table.describe("t").unwrap()])[0][5..7], [width.to_string(), bits.to_string()]);
            let (low, high) = (*values.choose(&mut rng).unwrap(), *values.choose(&mut rng).unwrap());
            let expected: Vec<_> = values
                .iter()
                .filter(|&&v| low.min(high) <= v && v < low.max(high))
                .map(|v| vec![v.to_string()])
                .collect();
            let found = table
                .select(&["v"], col("v").gt_eq(lit(low.min(high))).and(col("v").lt(lit(low.max(high)))))
                .await
                .unwrap();
            assert_eq!(cells(&found), expected, "{bits} of {width} bits");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn several_segments_keep_their_order_and_their_packed_size() {
    let rows = 2 * (1 << 22) + 33;
    let values = Int32Array::from_iter_values((0..rows).map(|row: i32| {
        if row % (1 << 22) == (1 << 22) - 1 || row == rows - 1 { 1 << 20 } else { row.wrapping_mul(7919) & 0xFFFFF }
    }));
    let source = batch(vec![("id", Arc::new(Int32Array::from_iter_values(0..rows))), ("v", Arc::new(values))]);
    let table = decompose(std::slice::from_ref(&source), "v=9", on_device()).await;
    assert_eq!(
        cells(&table.select(&["id"], col("v").eq(lit(1 << 20))).await.unwrap()),
        [["4194303"], ["8388607"], ["8388640"]]
    );
    assert_eq!(concat_batches(&source.schema(), &table.to_batches().await.unwrap()).unwrap(), source);
    let host_bytes: f64 = cells(&[table.describe("t").unwrap()])[1][8].parse().unwrap();
    assert!(host_bytes < f64::from(rows) * 21.0 / 8.0 * 1.05);
}

#[tokio::test(flavor = "multi_thread")]
async fn any_number_of_undecided_rows_is_refined() {
    // Around the size of a batch of prefetches, and around the most that a tile lists.
    for undecided in [1, 47, 48, 49, 63, 64, 65, 819, 820, 100_003] {
        let values = (0..undecided).map(|row| 512 + row % 2).chain([0, 4095]);
        let context = in_session(&[batch(vec![("v", Arc::new(Int32Array::from_iter_values(values)))])], "v=2").await;
        let run = run(&context, "SELECT count(*) FROM t WHERE v BETWEEN 513 AND 1023").await;
        assert_eq!((run.text(), run.metric("refined_rows")), ((undecided / 2).to_string(), undecided as usize + 1));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn skewed_columns_leave_few_rows_undecided() {
    let (mut rng, rows) = (StdRng::seed_from_u64(2), 600_000);
    let sentinel =
        Float64Array::from_iter_values((0..rows).map(|row| if row == 7 { 0.0 } else { 1013.0 + rng.random::<f64>() }));
    let zipf = Int64Array::from_iter_values((0..rows).map(|_| (rng.random::<f64>() * 25.0).exp() as i64));
    let expected = [
        sentinel.values().iter().filter(|v| (1013.4..=1013.5).contains(*v)).count(),
        zipf.values().iter().filter(|v| (2..=3000).contains(*v)).count(),
    ];
    let context = in_session(&[batch(vec![("band", Arc::new(sentinel)), ("zipf", Arc::new(zipf))])], "*=12").await;
    for (filter, expected) in ["band BETWEEN 1013.4 AND 1013.5", "zipf BETWEEN 2 AND 3000"].into_iter().zip(expected) {
        let run = run(&context, &format!("SELECT count(*) FROM t WHERE {filter}")).await;
        assert_eq!((run.text(), run.metric("device_rows")), (expected.to_string(), rows));
        assert!(run.metric("refined_rows") < rows / 200);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn dictionaries_may_differ_between_batches() {
    let dictionary = |keys: Vec<Option<i32>>, values: Vec<Option<&str>>| {
        batch(vec![(
            "d",
            Arc::new(DictionaryArray::<Int32Type>::new(keys.into(), Arc::new(StringArray::from(values)))),
        )])
    };
    let first = dictionary(
        vec![Some(0), Some(1), None, Some(3), Some(2)],
        vec![Some("7"), None, Some("b"), Some("7"), Some("unused")],
    );
    let second = dictionary(vec![Some(1), Some(0), None], vec![Some("b"), Some("12")]);
    let context = in_session(&[first, second], "").await;
    assert_eq!(text(&context, "SELECT d, count(*) FROM t GROUP BY d ORDER BY d").await, "12 1; 7 2; b 2; NULL 3");
    assert_eq!(text(&context, "SELECT sum(CAST(d AS INT)) FROM t WHERE d <> 'b'").await, "26");
}

#[tokio::test]
async fn what_does_not_decompose_rides_along() {
    let rows = 70_000;
    let source = batch(vec![
        ("id", Arc::new(Int32Array::from_iter_values(0..rows))),
        ("text", Arc::new(StringArray::from_iter_values((0..rows).map(|row| format!("row {row}"))))),
        ("wide", Arc::new(Decimal128Array::from_iter_values((0..rows).map(|row| i128::from(row) << 70)))),
        ("list", Arc::new(ListArray::from_iter_primitive::<Int32Type, _, _>((0..rows).map(|row| Some([Some(row)]))))),
    ]);
    let table = decompose(&[source.slice(0, 1000), source.slice(1000, 69_000)], "", on_cpu()).await;
    let reasons: Vec<_> = cells(&[table.describe("t").unwrap()]).into_iter().map(|mut row| row.remove(9)).collect();
    assert_eq!(
        reasons[1..],
        ["too many distinct strings", "its values span more than 64 bits", "its type does not decompose"]
            .map(|why| format!("{why}; kept as Arrow"))
    );
    let found = table
        .select(&["list", "text"], col("id").between(lit(998), lit(1001)).and(col("text").not_eq(lit("row 999"))))
        .await
        .unwrap();
    assert_eq!(cells(&found), [["[998]", "row 998"], ["[1000]", "row 1000"], ["[1001]", "row 1001"]]);
    assert_eq!(concat_batches(&source.schema(), &table.to_batches().await.unwrap()).unwrap(), source);
}

#[tokio::test]
async fn a_batch_of_another_schema_is_refused() {
    let ints = batch(vec![("v", Arc::new(Int32Array::from(vec![1])))]);
    let strings = batch(vec![("v", new_null_array(&DataType::Utf8, 1))]);
    let error =
        BwdTable::from_batches(ints.schema(), [ints.clone(), strings], &Split::default(), on_cpu()).await.unwrap_err();
    assert!(error.to_string().contains("a batch has the columns"), "{error}");
}

/// Counts its calls, as a planner and as a rule.
#[derive(Debug, Default)]
struct Witness(AtomicUsize);

#[async_trait::async_trait]
impl QueryPlanner for Witness {
    async fn create_physical_plan(&self, plan: &LogicalPlan, session: &dyn Session) -> Result<Arc<dyn ExecutionPlan>> {
        self.0.fetch_add(1, Ordering::Relaxed);
        DefaultPhysicalPlanner::default().create_physical_plan(plan, session).await
    }
}

impl PhysicalOptimizerRule for Witness {
    fn optimize(&self, plan: Arc<dyn ExecutionPlan>, _: &ConfigOptions) -> Result<Arc<dyn ExecutionPlan>> {
        self.0.fetch_add(1, Ordering::Relaxed);
        Ok(plan)
    }

    fn name(&self) -> &str {
        "witness"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

#[tokio::test]
async fn enabling_keeps_what_the_session_has() {
    let (planner, rule) = (Arc::new(Witness::default()), Arc::new(Witness::default()));
    let state = SessionStateBuilder::new_with_default_features().with_config(SessionConfig::new().with_batch_size(7));
    let context = SessionContext::new_with_state(
        state.with_query_planner(planner.clone()).with_physical_optimizer_rule(rule.clone()).build(),
    );
    text(&context, "CREATE TABLE t AS SELECT value AS v FROM range(100)").await;
    let (id, frame) = (context.session_id(), context.table("t").await.unwrap());
    datafusion_bwd::enable(&context);
    datafusion_bwd::enable(&context);
    text(&context, "SET bwd.devices = 'none'; SELECT * FROM bwd_decompose('t'); INSERT INTO t VALUES (100)").await;

    let before = [&planner, &rule].map(|witness| witness.0.load(Ordering::Relaxed));
    let run = run(&context, "SELECT v FROM t WHERE v > 79").await;
    assert_eq!([&planner, &rule].map(|witness| witness.0.load(Ordering::Relaxed)), before.map(|calls| calls + 1));
    assert_eq!(
        (run.batches.iter().map(RecordBatch::num_rows).collect::<Vec<_>>(), run.has("BwdScanExec")),
        (vec![7, 7, 7], true)
    );
    assert_eq!(context.state().session_id(), id);
    assert_eq!(context.execute_logical_plan(frame.into_unoptimized_plan()).await.unwrap().count().await.unwrap(), 101);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_large_count_is_refined_beside_its_launches() {
    if delegated(&[("RAYON_NUM_THREADS", "6")]) {
        return;
    }
    // Enough rows for two launches. Each value is in one row of 256.
    let values: UInt8Array = (0..1u32 << 16).map(|row| (row * 167) as u8).collect();
    let context = in_session(&vec![batch(vec![("v", Arc::new(values))]); 512], "v=7").await;
    let count = |query| Run::sql(&context, query);
    let queries = ["SELECT count(*) FROM t WHERE v BETWEEN 11 AND 20", "SELECT count(*) FROM t WHERE v > 100"];
    let runs = futures::future::try_join_all(queries.map(count)).await.unwrap();
    for (run, (values, undecided)) in runs.iter().zip([(10, 4), (155, 2)]) {
        assert_eq!(run.text(), (values << 17).to_string());
        assert_eq!([run.metric("device_rows"), run.metric("refined_rows")], [1 << 25, undecided << 17]);
    }
}

#[tokio::test]
async fn wide_rows_and_stocks_filters_are_shared_among_partitions_sooner() {
    let values: ArrayRef = Arc::new(Int32Array::from_iter_values(0..100_000));
    let wide = RecordBatch::try_from_iter((0..8).map(|column| (format!("c{column}"), Arc::clone(&values)))).unwrap();
    let context = in_session(&[wide], "").await;
    for (columns, more, partitions) in [("c0", "", 1), ("*", "", 4), ("c0", "AND cbrt(c2) < c3", 4)] {
        let run = run(&context, &format!("SELECT {columns} FROM t WHERE c1 >= 5 {more}")).await;
        assert_eq!(run.plan.properties().partitioning.partition_count(), partitions);
        let mut values: Vec<_> =
            run.batches.iter().flat_map(|batch| batch["c0"].as_primitive::<Int32Type>().values().to_vec()).collect();
        values.sort_unstable();
        assert!(values.into_iter().eq(5..100_000) && run.metric("device_rows") == 100_000);
    }
    let above = run(&context, "SELECT median(c0 * 0.5) FROM t WHERE c1 >= 5").await;
    assert_eq!((above.text().parse(), above.has("RepartitionExec")), (Ok(25_001.0), false));
}

#[tokio::test]
async fn nearly_unique_keys_go_to_stock_where_many_threads_would_idle() {
    let context = session(on_cpu());
    let create = "CREATE TABLE t AS SELECT value * 7 % 400009 AS k FROM range(410000)";
    text(&context, &format!("{create}; SELECT * FROM bwd_decompose('t')")).await;
    for (threads, is_ours) in [(8, true), (16, false)] {
        text(&context, &format!("SET datafusion.execution.target_partitions = {threads}")).await;
        let run = run(&context, "SELECT sum(k), sum(n * n) FROM (SELECT k, count(*) AS n FROM t GROUP BY k)").await;
        assert_eq!((run.text().as_str(), run.has("BwdAggregateExec")), ("80003400036 429982", is_ours));
    }
}

#[tokio::test]
async fn many_partitions_need_more_rows_for_a_device() {
    let context = session(preferring_device().with_min_device_rows(100_000));
    text(&context, "CREATE TABLE t AS SELECT value % 977 AS v FROM range(300000); SELECT * FROM bwd_decompose('t')")
        .await;
    for (threads, device_rows) in [(2, 300_000), (4, 0)] {
        text(&context, &format!("SET datafusion.execution.target_partitions = {threads}")).await;
        let run = run(&context, "SELECT v FROM t WHERE v < 5").await;
        assert_eq!((run.metric("output_rows"), run.metric("device_rows")), (1540, device_rows));
        assert_eq!(run.explain().contains("too few rows"), device_rows == 0);
    }
}
