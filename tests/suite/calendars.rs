//! Calendar functions of timestamps in filters and group keys, against stock.

use crate::support::*;

#[tokio::test(flavor = "multi_thread")]
async fn they_run_on_codes_in_any_zone() {
    // Two days in which Berlin's clocks go back, and two around the epoch.
    for (zone, start) in [
        ("None", -86_000),
        ("Some(\"UTC\")", 1_698_460_000),
        ("Some(\"Europe/Berlin\")", 1_698_460_000),
        ("Some(\"Asia/Kathmandu\")", 1_698_460_000),
    ] {
        let table = format!(
            "CREATE TABLE t AS SELECT value AS id, arrow_cast(CASE WHEN value % 50 > 0 THEN
                {start}000 + value * 2654435761 % 172800000 END, 'Timestamp(Millisecond, {zone})') AS ts FROM range(60000)"
        );
        let [stock, ours] = [stock(), session(on_device())];
        text(&stock, &table).await;
        text(&ours, &format!("{table}; SELECT * FROM bwd_decompose('t', 'ts=9')")).await;
        for expr in [
            "extract(hour FROM ts) = 2",
            "extract(dow FROM ts) IN (0, 3) AND extract(hour FROM ts) % 2 = 1",
            "coalesce(extract(hour FROM ts), 7) = 7 OR id < 9",
            "NOT (extract(day FROM ts) > extract(hour FROM ts) AND id > 500)",
            "date_trunc('day', ts) <> date_trunc('hour', ts)",
            "extract(hour FROM date_bin(INTERVAL '3 hours', ts)) < 9",
        ] {
            let query = format!("SELECT count(*), sum(id) FROM t WHERE {expr}");
            let found = run(&ours, &query).await;
            assert_eq!(found.text(), text(&stock, &query).await, "{zone}: {query}");
            assert!(found.has("BwdAggregateExec") && found.metric("device_rows") > 0, "{}", found.explain());
        }
        for (key, on_codes) in [
            ("date_bin(INTERVAL '90 minutes', ts)", true),
            ("extract(hour FROM ts) / 6", true),
            ("extract(hour FROM ts) > 11", true),
            ("extract(hour FROM ts) IS NULL", false),
        ] {
            let query = format!("SELECT {key}, count(*) FROM t GROUP BY 1 ORDER BY 1");
            let found = run(&ours, &query).await;
            assert_eq!(found.text(), text(&stock, &query).await, "{zone}: {query}");
            assert_eq!(found.has("BwdAggregateExec"), on_codes, "{zone}: {}", found.explain());
        }
    }
}

#[tokio::test]
async fn a_month_that_began_twice_keeps_its_first_minute() {
    // St John's set its clocks back at one minute past midnight, and the table ends in the repeated hour.
    let table =
        "CREATE TABLE t AS SELECT arrow_cast(1256000000 + value * 10, 'Timestamp(s, \"America/St_Johns\")') AS ts
        FROM range(104400); SELECT * FROM bwd_decompose('t')";
    let context = session(on_cpu());
    text(&context, table).await;
    assert_eq!(number(&context, "SELECT count(*) FROM t WHERE extract(month FROM ts) = 11").await, 6);
    assert_eq!(text(&context, "SELECT count(*) FROM t GROUP BY extract(month FROM ts) ORDER BY 1").await, "6; 104394");
}
