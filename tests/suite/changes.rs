//! Tables in memory that change, against a simple model.

use std::sync::Arc;

use datafusion::physical_plan::collect;
use rand::prelude::*;

use crate::support::*;

/// Each writer owns the rows of one `owner`, and keeps their values in a model. Every statement adds
/// or changes a value together with its negation, so a reader that sees a sum other than 0 has seen
/// half of one.
#[tokio::test(flavor = "multi_thread")]
async fn writers_and_readers_interleave() {
    let context = session(preferring_device());
    text(&context, "CREATE TABLE t AS SELECT -1 AS owner, value * 2 - 19999 AS v, 'old' AS s FROM range(20000)").await;
    text(&context, "SELECT * FROM bwd_decompose('t', 'v=6')").await;
    let writers = (0..3).map(|owner| {
        let (context, mut rng, mut model) = (context.clone(), StdRng::seed_from_u64(owner), Vec::<i64>::new());
        tokio::spawn(async move {
            for step in 0..40 {
                let (value, rows) = (1 << rng.random_range(0..40), [1, 1, 50, 3000][rng.random_range(0..4)]);
                let (chosen, beyond) = (format!("owner = {owner} AND (v > {value} OR v < -{value})"), model.iter().filter(|v| v.abs() > value).count());
                let (statement, count) = match rng.random_range(0..5) {
                    0 => {
                        model.retain(|v| v.abs() <= value);
                        (format!("DELETE FROM t WHERE {chosen}"), beyond)
                    }
                    1 => {
                        model.iter_mut().filter(|v| v.abs() > value).for_each(|v| *v /= 3);
                        (format!("UPDATE t SET v = v / 3, s = 'step {step}' WHERE {chosen}"), beyond)
                    }
                    _ => {
                        model.extend((0..rows).flat_map(|row| [value + row, -value - row]));
                        (format!("INSERT INTO t SELECT {owner}, ({value} + value / 2) * (1 - value % 2 * 2), 'new' FROM range({})", 2 * rows), 2 * rows as usize)
                    }
                };
                assert_eq!(number(&context, &statement).await, count as u64, "{statement}");
                let found = text(&context, &format!("SELECT count(*), coalesce(sum(v), 0) FROM t WHERE owner = {owner} AND v > {value}")).await;
                let expected: Vec<_> = model.iter().filter(|&&v| v > value).collect();
                assert_eq!(found, format!("{} {}", expected.len(), expected.into_iter().sum::<i64>()));
            }
        })
    });
    let writers = tokio::spawn(futures::future::try_join_all(writers.collect::<Vec<_>>()));
    let mut device_rows = 0;
    while !writers.is_finished() {
        let run = run(&context, "SELECT sum(v) FROM t WHERE v > 100 OR v < -100").await;
        assert_eq!(run.text(), "0");
        device_rows += run.metric("device_rows");
    }
    writers.await.unwrap().unwrap();
    assert!(device_rows > 0);
}

#[tokio::test]
async fn a_query_keeps_its_snapshot() {
    let context = session(preferring_device());
    text(&context, &format!("{}; SELECT * FROM bwd_decompose('t')", create_spread("t", 1000))).await;
    let plan =
        context.sql("SELECT count(*) FROM t WHERE id >= 400").await.unwrap().create_physical_plan().await.unwrap();
    text(&context, "TRUNCATE TABLE t; INSERT INTO t VALUES (500, 0, 0)").await;
    assert_eq!(cells(&collect(plan, context.task_ctx()).await.unwrap()), [["600"]]);
    assert_eq!(number(&context, "SELECT count(*) FROM t WHERE id >= 400").await, 1);
}

#[tokio::test]
async fn statements_planned_before_the_swap_are_not_lost() {
    let context = session(on_cpu());
    text(&context, "CREATE TABLE t(v INT) AS VALUES (1), (2)").await;
    let mut plans = Vec::new();
    for statement in ["INSERT INTO t VALUES (30)", "DELETE FROM t WHERE v = 1"] {
        plans.push(context.sql(statement).await.unwrap().create_physical_plan().await.unwrap());
    }
    text(&context, "SELECT * FROM bwd_decompose('t')").await;
    for plan in plans {
        collect(Arc::clone(&plan), context.task_ctx()).await.unwrap();
    }
    assert_eq!(text(&context, "SELECT v FROM t").await, "2; 30");
}

#[tokio::test]
async fn small_inserts_are_merged_in_order() {
    let context = session(on_device());
    text(&context, "CREATE TABLE t AS SELECT value AS v FROM range(5000); SELECT * FROM bwd_decompose('t')").await;
    for value in 5000..5300 {
        text(&context, &format!("INSERT INTO t VALUES ({value})")).await;
    }
    assert_eq!(number(&context, "SELECT segments FROM bwd_columns()").await, 2);
    let run = run(&context, "SELECT v FROM t WHERE v BETWEEN 4999 AND 5002").await;
    assert_eq!((run.text().as_str(), run.metric("device_rows")), ("4999; 5000; 5001; 5002", 5300));
}
