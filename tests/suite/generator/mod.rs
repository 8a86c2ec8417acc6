//! Seeded random tables, splits and queries, compared with stock on the CPU path and on a device.
//!
//! `BWD_TEST_SCALE` multiplies the number of cases, and `BWD_TEST_SEED` moves to other ones.

mod joins;
mod queries;
pub mod tables;

use std::sync::Arc;

use datafusion::common::{DataFusionError, Result};
use datafusion::datasource::MemTable;
use datafusion::functions_aggregate::expr_fn::{count, sum};
use datafusion::prelude::{DataFrame, Expr, SessionContext, col, lit};
use datafusion::sql::unparser::Unparser;
use datafusion_bwd::BwdTable;
use futures::{FutureExt, StreamExt, stream};
use queries::Queries;
use rand::prelude::*;
use tables::Table;

use crate::support::{Run, cells, knob, on_cpu, on_device, preferring_device, session, stock};

type Query = Box<dyn Fn(DataFrame) -> Result<DataFrame> + Send + Sync>;

/// One table, `t`, in four sessions.
struct Sessions {
    stock: SessionContext,
    cpu: SessionContext,
    device: SessionContext,
    /// For filters that are left to stock, and kernels that are not worth waiting for.
    lenient: SessionContext,
}

impl Sessions {
    async fn new(table: &Table) -> Self {
        let this = Self {
            stock: stock(),
            cpu: session(on_cpu()),
            device: session(on_device()),
            lenient: session(preferring_device()),
        };
        this.stock
            .register_table(
                "t",
                Arc::new(MemTable::try_new(Arc::clone(&table.schema), vec![table.loads.concat()]).unwrap()),
            )
            .unwrap();
        let decomposed = BwdTable::from_batches(
            Arc::clone(&table.schema),
            table.loads[0].clone(),
            &table.split.parse().unwrap(),
            on_device(),
        )
        .await
        .unwrap();
        for context in [&this.cpu, &this.device, &this.lenient] {
            context.register_table("t", Arc::new(decomposed.clone())).unwrap();
        }
        for load in table.loads[1..].iter().filter(|load| !load.is_empty()) {
            this.cpu.read_batches(load.clone()).unwrap().write_table("t", Default::default()).await.unwrap();
        }
        this
    }

    async fn run(context: &SessionContext, query: &Query) -> Result<Run> {
        Run::of(query(context.table("t").await?)?).await
    }

    /// Stock's run, unless the query fails there.
    async fn reference(&self, query: &Query) -> Option<Run> {
        std::panic::AssertUnwindSafe(Self::run(&self.stock, query)).catch_unwind().await.ok()?.ok()
    }

    /// Compares the answers, and returns the runs on the CPU and with a device.
    async fn check(&self, query: Query, ordered: bool, wait_for_kernels: bool, case: &str) -> Option<[Run; 2]> {
        let expected = self.reference(&query).await?;
        let on_device = match Self::run(if wait_for_kernels { &self.device } else { &self.cpu }, &query).await {
            Err(error) if needs_the_cpu(&error) => Self::run(&self.lenient, &query).await,
            result => result,
        };
        Some([Self::run(&self.cpu, &query).await, on_device].map(|run| {
            let run = run.unwrap_or_else(|error| panic!("{case}: {error}\n{}", expected.explain()));
            assert_same(&run, &expected, ordered, case);
            run
        }))
    }
}

fn needs_the_cpu(error: &DataFusionError) -> bool {
    ["left to stock", "computed on the CPU"].iter().any(|cause| error.to_string().contains(cause))
}

fn close(a: &str, b: &str) -> bool {
    matches!((a.parse::<f64>(), b.parse::<f64>()), (Ok(a), Ok(b)) if (a - b).abs() <= 1e-9 * a.abs().max(b.abs()).max(1.0))
}

fn assert_same(run: &Run, expected: &Run, ordered: bool, case: &str) {
    let schema = run.plan.schema();
    let types =
        |run: &Run| run.plan.schema().fields().iter().map(|field| field.data_type().clone()).collect::<Vec<_>>();
    assert_eq!(types(run), types(expected), "{case}");
    assert_eq!(run.metric("fallbacks"), 0, "{case}\n{}", run.explain());
    assert!(!run.explain().contains("stock_joins=(Internal error"), "{case}\n{}", run.explain());
    if run.explain().contains("it orders floats that may be") {
        // Stock's own MIN or MAX ran, whose result for NaN depends on how rows fall into partitions.
        return;
    }
    let [ours, theirs] = [run, expected].map(|run| {
        let mut rows = cells(&run.batches);
        if !ordered {
            rows.sort();
        }
        rows
    });
    // Only aggregates of floats may differ, in their last digits.
    let loose: Vec<_> = schema
        .fields()
        .iter()
        .map(|field| field.data_type().is_floating() && field.name().starts_with("aggregate"))
        .collect();
    let same = |a: &Vec<String>, b: &Vec<String>| {
        a.iter().zip(b).zip(&loose).all(|((a, b), &loose)| a == b || (loose && close(a, b)))
    };
    let difference = ours.iter().zip(&theirs).find(|(a, b)| !same(a, b));
    assert!(
        ours.len() == theirs.len() && difference.is_none(),
        "{case}: {} rows against {}, {difference:?}\n{}\n{schema}",
        ours.len(),
        theirs.len(),
        run.explain()
    );
}

/// What the cases of a test came to.
#[derive(Debug, Default)]
struct Tally {
    compared: usize,
    on_device: usize,
    refined: usize,
    fused: usize,
}

impl Tally {
    fn add(&mut self, runs: Option<[Run; 2]>, operator: &str) {
        if let Some([cpu, device]) = runs {
            assert_eq!(cpu.metric("device_rows"), 0);
            self.compared += 1;
            self.on_device += usize::from(device.metric("device_rows") > 0);
            self.refined += usize::from(device.metric("refined_rows") > 0);
            self.fused += usize::from(cpu.has(operator));
        }
    }
}

/// Whether a case that may aggregate runs on the device too. Each new shape costs a build.
fn is_worth_a_kernel(seed: u64, number: usize) -> bool {
    (number as u64 + seed).is_multiple_of(knob("BWD_TEST_KERNEL_EVERY", 7))
}

/// Runs `cases` on each of `tables` random tables, on all cores.
async fn for_tables<F: Future<Output = Tally> + Send + 'static>(
    tables: u64,
    max_rows: usize,
    cases: fn(u64, Table, Sessions, StdRng) -> F,
) -> Tally {
    let first = knob("BWD_TEST_SEED", 0);
    let tasks = (first..first + tables * knob("BWD_TEST_SCALE", 1)).map(|seed| {
        tokio::spawn(async move {
            let mut rng = StdRng::seed_from_u64(seed);
            let table = Table::random(&mut rng, max_rows);
            let sessions = Sessions::new(&table).await;
            cases(seed, table, sessions, rng).await
        })
    });
    let tallies: Vec<_> =
        stream::iter(tasks).buffer_unordered(std::thread::available_parallelism().unwrap().get()).collect().await;
    let total = tallies.into_iter().map(Result::unwrap).fold(Tally::default(), |a, b| Tally {
        compared: a.compared + b.compared,
        on_device: a.on_device + b.on_device,
        refined: a.refined + b.refined,
        fused: a.fused + b.fused,
    });
    println!("{total:?}");
    total
}

#[tokio::test(flavor = "multi_thread")]
async fn selections() {
    let tally = for_tables(60, usize::MAX, |seed, table, sessions, mut rng| async move {
        let mut tally = Tally::default();
        for number in 0..25 {
            let mut queries = Queries { table: &table, rng: &mut rng };
            let (filter, column) = (queries.predicate(number % 4), queries.column());
            let case = format!("seed {seed}, split {}, {filter}", table.split);
            let query: Query = match number % 3 {
                0 => Box::new(move |rows| rows.filter(filter.clone())?.select([col("id"), column.clone()])),
                _ => Box::new(move |rows| rows.filter(filter.clone())?.aggregate(vec![], vec![count(lit(1i64))])),
            };
            tally.add(sessions.check(query, false, true, &case).await, "BwdAggregateExec");
        }
        tally
    });
    let tally = tally.await;
    assert!(tally.on_device > tally.compared / 3 && tally.refined > tally.compared / 10, "{tally:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn computed_filters() {
    let tally = for_tables(60, 40_000, |seed, table, sessions, mut rng| async move {
        let mut tally = Tally::default();
        for number in 0..20 {
            let mut queries = Queries { table: &table, rng: &mut rng };
            let (computed, other) = (queries.computed_test(), queries.predicate(0));
            let filter =
                [computed.clone(), computed.clone().and(other.clone()), !computed.or(other)][number % 3].clone();
            let case = format!("seed {seed}, split {}, {filter}", table.split);
            let query: Query = match number % 2 {
                0 => Box::new(move |rows| rows.filter(filter.clone())?.select([col("id")])),
                _ => Box::new(move |rows| rows.filter(filter.clone())?.aggregate(vec![], vec![sum(col("id"))])),
            };
            let runs = sessions.check(query, false, is_worth_a_kernel(seed, number) || number % 2 == 0, &case).await;
            tally.add(runs.filter(|[cpu, _]| cpu.explain().contains("computed_on_cpu")), "BwdAggregateExec");
        }
        tally
    });
    let tally = tally.await;
    assert!(
        tally.compared > 200 && tally.fused > tally.compared / 4 && tally.refined > tally.compared / 30,
        "{tally:?}"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn functions_in_filters() {
    let tally = for_tables(60, 10_000, |seed, table, sessions, mut rng| async move {
        let mut tally = Tally::default();
        for _ in 0..25 {
            let filter = Queries { table: &table, rng: &mut rng }.function_test();
            let case = format!("seed {seed}, split {}, {filter}", table.split);
            let query: Query = Box::new(move |rows| rows.filter(filter.clone())?.select([col("id")]));
            tally.add(sessions.check(query, false, true, &case).await, "BwdScanExec");
        }
        tally
    });
    let tally = tally.await;
    assert!(tally.on_device > tally.compared / 5 && tally.refined > tally.compared / 30, "{tally:?}");
}

/// Random filters and keys under the aggregates that `draw` makes.
async fn group_and_aggregate(
    (seed, table, sessions, mut rng): (u64, Table, Sessions, StdRng),
    draw: fn(&mut Queries) -> Expr,
) -> Tally {
    let mut tally = Tally::default();
    for number in 0..20 {
        let mut queries = Queries { table: &table, rng: &mut rng };
        let filter = if number % 4 == 0 { lit(true) } else { queries.predicate(number % 2) };
        let keys: Vec<_> = (0..number % 3).map(|index| queries.key().alias(format!("key{index}"))).collect();
        let aggregates: Vec<_> =
            (0..(number + 1) % 4).map(|index| draw(&mut queries).alias(format!("aggregate{index}"))).collect();
        let case = format!(
            "seed {seed}, split {}, {filter}, {keys:?}, {}",
            table.split,
            aggregates.iter().map(Expr::to_string).collect::<Vec<_>>().join(", ")
        );
        let query: Query =
            Box::new(move |rows| rows.filter(filter.clone())?.aggregate(keys.clone(), aggregates.clone()));
        tally.add(sessions.check(query, false, is_worth_a_kernel(seed, number), &case).await, "BwdAggregateExec");
    }
    tally
}

#[tokio::test(flavor = "multi_thread")]
async fn aggregates() {
    let tally = for_tables(60, 40_000, |seed, table, sessions, rng| {
        group_and_aggregate((seed, table, sessions, rng), |queries| queries.aggregate(false))
    });
    let tally = tally.await;
    assert!(tally.fused > tally.compared / 4 && tally.on_device > tally.compared / 30, "{tally:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn statistics() {
    let tally = for_tables(30, 10_000, |seed, table, sessions, rng| {
        group_and_aggregate((seed, table, sessions, rng), |queries| queries.statistic())
    });
    let tally = tally.await;
    assert!(tally.fused > tally.compared / 5 && tally.on_device > tally.compared / 30, "{tally:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn joins() {
    let tally = for_tables(40, 5000, |seed, table, sessions, mut rng| async move {
        let mut tally = Tally::default();
        for number in 0..15 {
            let (query, case) = Queries { table: &table, rng: &mut rng }.joins([1, 1, 2, 1, 3][number % 5]);
            let case = format!("seed {seed}, split {}, {case}", table.split);
            tally.add(sessions.check(query, false, is_worth_a_kernel(seed, number), &case).await, "BwdJoinExec");
        }
        tally
    });
    let tally = tally.await;
    assert!(tally.fused > tally.compared / 5 && tally.on_device > tally.compared / 30, "{tally:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn aggregates_before_joins() {
    let tally = for_tables(30, 5000, |seed, table, sessions, mut rng| async move {
        let mut tally = Tally::default();
        for _ in 0..15 {
            let (query, case) = Queries { table: &table, rng: &mut rng }.join_of_groups();
            let case = format!("seed {seed}, split {}, {case}", table.split);
            tally.add(sessions.check(query, false, false, &case).await, "BwdAggregateExec");
        }
        tally
    });
    let tally = tally.await;
    assert!(tally.fused > tally.compared / 12, "{tally:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn top_k() {
    let tally = for_tables(30, usize::MAX, |seed, table, sessions, mut rng| async move {
        let mut tally = Tally::default();
        for number in 0..12 {
            let mut queries = Queries { table: &table, rng: &mut rng };
            let filter = if number % 3 == 0 { lit(true) } else { queries.predicate(1) };
            let mut order: Vec<_> = (0..=number % 2).map(|_| queries.order()).collect();
            // Without `id` among the keys, only the keys of tied rows are sure to agree.
            order.extend((number % 4 < 2).then(|| col("id").sort(false, false)));
            let (skip, fetch) = ([0, 0, 5][number % 3], [1, 7, 100, 3000][rng.random_range(0..4)]);
            let case = format!("seed {seed}, split {}, {filter}, {order:?}, {skip}, {fetch}", table.split);
            let keys: Vec<_> =
                order.iter().enumerate().map(|(index, key)| key.expr.clone().alias(format!("key{index}"))).collect();
            let query: Query = Box::new(move |rows| {
                rows.filter(filter.clone())?.sort(order.clone())?.limit(skip, Some(fetch))?.select(keys.clone())
            });
            tally.add(sessions.check(query, true, true, &case).await, "BwdTopKExec");
        }
        tally
    });
    let tally = tally.await;
    assert!(tally.fused > tally.compared / 3 && tally.on_device > tally.compared / 5, "{tally:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn exact_answers_lie_between_their_bounds() {
    let tally = for_tables(40, 10_000, |seed, table, sessions, mut rng| async move {
        let mut tally = Tally::default();
        for number in 0..15 {
            let mut queries = Queries { table: &table, rng: &mut rng };
            let sql = |expr: Expr| Unparser::default().expr_to_sql(&expr).map(|sql| sql.to_string());
            let (Ok(aggregate), Ok(filter)) = (sql(queries.aggregate(true)), sql(queries.predicate(number % 3))) else {
                continue;
            };
            let query = format!("SELECT {aggregate} FROM t WHERE {filter}");
            let Ok(exact) = Run::sql(&sessions.stock, &query).await else { continue };
            let context = if number == 0 { &sessions.device } else { &sessions.cpu };
            let bounds = match Run::sql(
                context,
                &format!("SELECT lower, upper, note FROM bwd_bounds('{}')", query.replace('\'', "''")),
            )
            .await
            {
                Err(error) if needs_the_cpu(&error) => continue,
                result => result.unwrap_or_else(|error| panic!("seed {seed}, {query}: {error}")),
            };
            let (exact, data_type, bounds) =
                (exact.text(), exact.plan.schema().field(0).data_type().clone(), cells(&bounds.batches).remove(0));
            let case = format!("seed {seed}, split {}, {query}: {exact} against {bounds:?}", table.split);
            tally.compared += 1;
            if exact == "NULL" || bounds[2].contains("is NULL") {
                assert!(exact == "NULL" && bounds[2] != "NULL", "{case}");
            } else if bounds[0] == "NULL" {
                assert!(bounds[2].starts_with("no bound exists"), "{case}");
            } else if data_type.is_numeric()
                && ![&exact, &bounds[0], &bounds[1]].iter().any(|text| text.contains("NaN"))
            {
                let [lower, exact, upper] = [&bounds[0], &exact, &bounds[1]].map(|text| {
                    if data_type.is_floating() {
                        (0, text.parse::<f64>().unwrap())
                    } else {
                        (text.replace('.', "").parse::<i128>().unwrap(), 0.0)
                    }
                });
                assert!(lower <= exact && exact <= upper, "{case}");
                tally.fused += 1;
                tally.refined += usize::from(lower < upper);
            }
        }
        tally
    });
    let tally = tally.await;
    assert!(tally.fused > tally.compared / 4 && tally.refined > tally.compared / 10, "{tally:?}");
}
