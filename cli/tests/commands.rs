//! The `bwd` binary, as a user runs it.

use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

/// The exit code, the output and the errors.
fn bwd(folder: &Path, arguments: &[&str], input: &str) -> (i32, String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_bwd"));
    command.args(arguments).current_dir(folder).env("HOME", folder);
    let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    process.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    let output = process.wait_with_output().unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8(output.stdout).unwrap(),
        String::from_utf8(output.stderr).unwrap(),
    )
}

#[test]
fn queries_a_parquet_file_from_a_script_as_windows_saves_it() {
    let folder = tempfile::tempdir().unwrap();
    let script = "\u{FEFF}-- Trips; a few of them\r\n\
        COPY (SELECT value AS id, value * 3 AS lon FROM range(1000)) TO 'trips.parquet';\r\n\
        CREATE EXTERNAL TABLE trips STORED AS PARQUET LOCATION 'trips.parquet';\r\n\
        SELECT width FROM bwd_decompose('trips', 'lon=4') WHERE column_name = 'lon';\r\n";
    std::fs::write(folder.path().join("load.sql"), script).unwrap();
    let arguments =
        ["-q", "--format", "csv", "-f", "load.sql", "-c", "SELECT id FROM trips WHERE lon BETWEEN 29 AND 33"];
    assert_eq!(bwd(folder.path(), &arguments, ""), (0, "count\n1000\nwidth\n10\nid\n10\n11\n".into(), String::new()));
}

#[test]
fn exits_cleanly_while_its_first_kernel_is_being_built() {
    let folder = tempfile::tempdir().unwrap();
    let load = "SET bwd.devices = 'all'; SET bwd.min_device_rows = 0;
        CREATE TABLE t AS SELECT value AS a FROM range(9000); SELECT count(*) FROM bwd_decompose('t');";
    // The second run starts its device from the cache, so that the compiler has not run before.
    for query in ["count(*)", "sum(a * a)"] {
        let script = format!("{load} EXPLAIN ANALYZE SELECT {query} FROM t WHERE a > 7");
        let mut command = Command::new(env!("CARGO_BIN_EXE_bwd"));
        command
            .args(["-c", &script])
            .env("BWD_CACHE_DIR", folder.path())
            .env("POCL_CACHE_DIR", folder.path().join("pocl"));
        let output = command.output().unwrap();
        let plan = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success(), "{output:?}");
        assert_eq!(plan.contains("still being built"), query != "count(*)", "{plan}");
    }
}

#[test]
fn formats_for_programs_print_every_row() {
    let folder = tempfile::tempdir().unwrap();
    for format in ["csv", "tsv", "json", "nd-json"] {
        let (_, output, _) = bwd(folder.path(), &["-q", "--format", format], "SELECT 7 AS n FROM range(30000)");
        assert_eq!(output.matches('7').count(), 30000, "{format}");
    }
}

#[test]
fn the_first_failure_ends_the_run() {
    let folder = tempfile::tempdir().unwrap();
    let script = "SELECT 1 AS first; SELECT * FROM nowhere; SELECT 2 AS later";
    std::fs::write(folder.path().join("bad.sql"), script).unwrap();
    for (arguments, input) in [(&["-c", script][..], ""), (&["-f", "bad.sql"], ""), (&[], script)] {
        let (code, output, errors) = bwd(folder.path(), arguments, input);
        assert!(code == 1 && output.contains("first") && !output.contains("later") && errors.contains("nowhere"));
    }
    let (code, _, errors) = bwd(folder.path(), &["-f", "missing.sql"], "");
    assert!(code == 1 && errors.contains("cannot read missing.sql"));
}

#[test]
fn bench_varies_literals_and_notices_a_difference() {
    let folder = tempfile::tempdir().unwrap();
    let script = "CREATE TABLE t AS SELECT l_quantity AS q, l_shipdate AS d FROM tpch('lineitem', 0.001);
        SET bwd.devices = 'none'; SELECT * FROM bwd_decompose('t');
        -- a count
        SELECT count(*), 'it''s; here' FROM t WHERE d < DATE '1995-01-09' /* vary */ AND q > 9 /* vary */;
        SELECT random();";
    std::fs::write(folder.path().join("suite.sql"), script).unwrap();
    let (code, output, errors) =
        bwd(folder.path(), &["bench", "suite.sql", "--json", "--repeats", "1", "--export", "rows"], "");
    let lines: Vec<serde_json::Value> = output.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(code == 1 && errors.contains("1 of the answers differ"), "{errors}");
    assert_eq!([&lines[0]["same"], &lines[1]["same"]], [true, false]);
    assert_eq!(lines[0]["name"], "a count");
    assert_eq!(
        lines[0]["peer"]["variants"][1],
        "SELECT count(*), 'it''s; here' FROM t WHERE d < DATE '1995-01-10' AND q > 10"
    );
    assert!(["bwd_ms", "stock_ms", "first_ms"].iter().all(|time| lines[0][time].as_f64().unwrap() > 0.0));
}

#[test]
fn the_manuals_sql_runs() {
    let (folder, root) = (tempfile::tempdir().unwrap(), Path::new(env!("CARGO_MANIFEST_DIR")).join(".."));
    let rows =
        "(SELECT value AS id, 260000 + value AS lon, 5040000 + value AS lat, value % 90 AS fare FROM range(9999))";
    let files = format!("COPY {rows} TO 'trips.parquet'; COPY {rows} TO 'sales/' STORED AS CSV");
    assert_eq!(bwd(folder.path(), &[], &files).0, 0);
    let mut examples = 0;
    for page in ["README.md", "docs/cli.md", "docs/devices.md", "docs/sql.md"] {
        let text = std::fs::read_to_string(root.join(page)).unwrap();
        let blocks: Vec<_> = text.split("```sql").skip(1).map(|rest| rest.split("```").next().unwrap()).collect();
        let trips = if text.contains("CREATE EXTERNAL TABLE trips") {
            ""
        } else {
            "CREATE EXTERNAL TABLE trips STORED AS PARQUET LOCATION 'trips.parquet';"
        };
        let (code, _, errors) = bwd(folder.path(), &[], &format!("{trips} {}", blocks.concat()));
        assert_eq!(code, 0, "{page}: {errors}");
        examples += blocks.len();
    }
    assert!(examples >= 5);
}

#[test]
fn the_demo_agrees_with_stock() {
    let (code, output, errors) = bwd(tempfile::tempdir().unwrap().path(), &["demo"], "");
    assert_eq!((code, output.matches(" yes ").count()), (0, 4), "{errors}");
}

#[test]
fn devices_lists_what_there_is() {
    let (code, output, _) = bwd(tempfile::tempdir().unwrap().path(), &["devices"], "");
    assert!(code == 0 && output.contains("Portable Computing Language"), "{output}");
}
