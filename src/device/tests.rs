//! Queries on a device whose driver fails.

#[allow(dead_code)]
#[path = "../../tests/suite/support.rs"]
mod support;

use datafusion::prelude::SessionContext;
use support::*;

use super::faults::{Call, Fault, arm};

const QUERIES: [&str; 3] = [
    "SELECT count(*) FROM t WHERE a BETWEEN 1000001 AND 9000001",
    "SELECT id, b FROM t WHERE a < 100001 ORDER BY id",
    "SELECT sum(b) FROM t WHERE a > 3000001",
];

async fn answers(context: &SessionContext) -> (Vec<String>, usize, usize) {
    let (mut answers, mut device_rows, mut fallbacks) = (Vec::new(), 0, 0);
    for query in QUERIES {
        let run = run(context, query).await;
        answers.push(run.text());
        (device_rows, fallbacks) = (device_rows + run.metric("device_rows"), fallbacks + run.metric("fallbacks"));
    }
    (answers, device_rows, fallbacks)
}

async fn table_and_answers() -> (SessionContext, Vec<String>) {
    let context = session(preferring_device());
    text(&context, &create_spread("t", 140_000)).await;
    let expected = answers(&context).await.0;
    (context, expected)
}

const DECOMPOSE: &str = "SELECT * FROM bwd_decompose('t', 'a=10')";
const FAULTS: &str = "SELECT sum(faults) FROM bwd_devices()";

#[tokio::test(flavor = "multi_thread")]
async fn each_call_may_fail() {
    // A cached program that fails to load is simply built again, which is no fault.
    let cache = tempfile::tempdir().unwrap();
    if delegated(&[("BWD_CACHE_DIR", cache.path().to_str().unwrap())]) {
        return;
    }
    let (context, expected) = table_and_answers().await;
    text(&context, DECOMPOSE).await;
    for call in [Call::Build, Call::Allocate, Call::Upload, Call::Launch, Call::Read] {
        let (mut struck, mut fallbacks, faults) = (0, 0, number(&context, FAULTS).await);
        for skip in 0.. {
            text(&context, "SET bwd.devices = 'none'; SELECT * FROM bwd_decompose('t')").await;
            text(&context, &format!("SET bwd.devices = '{}'", test_devices())).await;
            arm(Some(Fault { call, skip, hang: false }));
            text(&context, DECOMPOSE).await;
            let (found, _, fell_back) = answers(&context).await;
            assert_eq!(found, expected, "{call:?} after {skip}");
            // This waits for the aggregate kernel's build.
            text(&context, FAULTS).await;
            if arm(None).is_some() {
                break;
            }
            (struck, fallbacks) = (struck + 1, fallbacks + fell_back);
        }
        assert!(struck > 0 && number(&context, FAULTS).await > faults, "{call:?}");
        assert!(fallbacks > 0 || call == Call::Build, "{call:?}");
    }
    assert!(
        text(&context, "SELECT state, last_fault FROM bwd_devices() WHERE faults > 0")
            .await
            .contains("ready Read failed")
    );
    assert_eq!(answers(&context).await, (expected, 3 * 140_000, 0));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_device_that_hangs_is_given_up() {
    if delegated(&[]) {
        return;
    }
    let (context, expected) = table_and_answers().await;
    text(&context, DECOMPOSE).await;
    arm(Some(Fault { call: Call::Launch, skip: 0, hang: true }));
    let (found, _, fallbacks) = answers(&context).await;
    assert_eq!((found, fallbacks), (expected, 1));
    assert_eq!(
        text(&context, "SELECT in_use, state FROM bwd_devices() WHERE state LIKE 'failed%'").await,
        "false failed: a call to the driver did not return"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_device_that_fails_its_self_test_is_not_used() {
    if delegated(&[("BWD_TEST_DEVICES", "portable")]) {
        return;
    }
    let (context, expected) = table_and_answers().await;
    // Four kernels are warmed up first.
    arm(Some(Fault { call: Call::Launch, skip: 4, hang: false }));
    text(&context, DECOMPOSE).await;
    assert_eq!(answers(&context).await, (expected, 0, 0));
    text(&context, "SET bwd.require_device = true").await;
    assert_fails(&context, QUERIES[0], "has failed: Launch failed").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_gpu_in_host_memory_gets_no_copy() {
    if delegated(&[("BWD_TEST_INTEGRATED", "1"), ("BWD_TEST_DEVICES", "portable")]) {
        return;
    }
    let context = session(on_device().with_require_device(false));
    text(&context, &create_spread("t", 2_200_000)).await;
    let query = "SELECT count(*) FROM t WHERE a BETWEEN 1000001 AND 9000001 AND b > 77";
    let expected = text(&context, query).await;
    assert_eq!(
        text(&context, "SELECT min(device_bits), sum(device_bytes) FROM bwd_decompose('t', 'a=10')").await,
        "10 0"
    );
    let run = run(&context, query).await;
    assert_eq!(run.text(), expected);
    // Such a GPU is no faster than the cores, so they take a share.
    assert!(
        run.metric("device_rows") > 0 && run.metric("cpu_rows") > 0 && run.metric("refined_rows") > 0,
        "{}",
        run.explain()
    );
}
