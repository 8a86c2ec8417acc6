//! Many clients at once, some slow and some gone early.

use std::sync::Arc;

use futures::StreamExt;
use rand::prelude::*;

use crate::support::*;

fn query(number: usize) -> String {
    let low = 500_003 * (number / 4 + 1);
    match number % 4 {
        0 => format!("SELECT count(*) FROM t WHERE a BETWEEN {low} AND 12000001"),
        1 => format!("SELECT id, b FROM t WHERE a BETWEEN {low} AND {}", low + 30_000),
        2 => format!("SELECT id % 5, sum(b) FROM t WHERE a > {low} GROUP BY 1"),
        _ => format!("SELECT id FROM t WHERE b > {low} ORDER BY a DESC, id LIMIT 5"),
    }
}

fn sorted(run: &Run) -> Vec<Vec<String>> {
    let mut rows = cells(&run.batches);
    rows.sort();
    rows
}

/// `BWD_TEST_QUERIES` and `BWD_TEST_ROWS` make it longer.
#[tokio::test(flavor = "multi_thread")]
async fn sixty_four_clients() {
    if delegated(&[]) {
        return;
    }
    let runtime = datafusion::execution::runtime_env::RuntimeEnvBuilder::new()
        .with_memory_limit(1 << 40, 1.0)
        .build_arc()
        .unwrap();
    let context = datafusion::prelude::SessionContext::new_with_config_rt(
        session(on_device()).copied_config(),
        Arc::clone(&runtime),
    );
    datafusion_bwd::enable(&context);
    text(&context, &create_spread("t", knob("BWD_TEST_ROWS", 200_000) as usize)).await;
    let mut expected = Vec::new();
    for number in 0..16 {
        expected.push(sorted(&run(&context, &query(number)).await));
    }
    text(&context, "SELECT * FROM bwd_decompose('t', 'a=12')").await;
    let memory =
        async || (text(&context, "SELECT used_bytes FROM bwd_devices()").await, runtime.memory_pool.reserved());
    let (before, expected) = (memory().await, Arc::new(expected));

    // It never reads on, and must hold up nobody.
    let mut slow = context.sql("SELECT * FROM t WHERE a > 100001").await.unwrap().execute_stream().await.unwrap();
    slow.next().await.unwrap().unwrap();
    let clients = (0..64).map(|seed| {
        let (context, expected, mut rng) = (context.clone(), Arc::clone(&expected), StdRng::seed_from_u64(seed));
        tokio::spawn(async move {
            for _ in 0..knob("BWD_TEST_QUERIES", 6) {
                let number = rng.random_range(0..expected.len());
                if rng.random_ratio(1, 3) {
                    let patience = std::time::Duration::from_micros(rng.random_range(0..3000));
                    drop(tokio::time::timeout(patience, Run::sql(&context, &query(number))).await);
                } else {
                    let run = run(&context, &query(number)).await;
                    assert_eq!(sorted(&run), expected[number]);
                    assert!(run.metric("device_rows") > 0 && run.metric("fallbacks") == 0);
                }
            }
        })
    });
    futures::future::try_join_all(clients.collect::<Vec<_>>()).await.unwrap();
    drop(slow);
    assert_eq!(memory().await, before);

    // Tasks of dropped queries end on their own threads.
    text(&context, "DROP TABLE t").await;
    for _ in 0..500 {
        if memory().await.1 == 0 {
            break;
        }
        tokio::time::sleep(std::time::Duration::from_millis(10)).await;
    }
    assert_eq!((number(&context, "SELECT sum(used_bytes) FROM bwd_devices()").await, memory().await.1), (0, 0));
}
