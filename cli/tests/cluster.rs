//! Real worker processes on loopback, queried through the library and the shell.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Output, Stdio};
use std::sync::Arc;
use std::time::Duration;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::util::display::array_value_to_string;
use datafusion::common::Result;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::object_store::memory::InMemory;
use datafusion::prelude::{SessionConfig, SessionContext};
use datafusion_bwd::cluster::{Access, Cluster};
use futures::{StreamExt, TryStreamExt};
use tempfile::TempDir;

fn bwd(folder: &Path, arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_bwd"));
    command.args(arguments).current_dir(folder).env("HOME", folder).env_remove("BWD_TOKEN").stdin(Stdio::null());
    command
}

fn printed(output: std::io::Result<Output>) -> (bool, String) {
    let output = output.unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

struct Worker {
    process: Child,
    url: String,
}

impl Worker {
    fn start(folder: &Path, address: &str, arguments: &[&str]) -> Self {
        let mut process =
            bwd(folder, &["worker", "--listen", address]).args(arguments).stdout(Stdio::piped()).spawn().unwrap();
        let line = BufReader::new(process.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        Self { process, url: line.strip_prefix("listening on ").unwrap().into() }
    }

    fn kill(&mut self) {
        _ = self.process.kill();
        self.process.wait().unwrap();
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Workers in a new folder, a session on them, and a stock one.
struct Setup {
    workers: Vec<Worker>,
    folder: TempDir,
    ours: SessionContext,
    stock: SessionContext,
}

fn rows(batches: &[RecordBatch]) -> Vec<String> {
    let row = |batch: &RecordBatch, row| {
        batch.columns().iter().map(|column| array_value_to_string(column, row).unwrap()).collect::<Vec<_>>().join(" ")
    };
    batches.iter().flat_map(|batch| (0..batch.num_rows()).map(move |index| row(batch, index))).collect()
}

async fn try_sql(context: &SessionContext, sql: &str) -> Result<String> {
    Ok(rows(&context.sql(sql).await?.collect().await?).join("; "))
}

async fn sql(context: &SessionContext, sql: &str) -> String {
    try_sql(context, sql).await.unwrap_or_else(|error| panic!("{sql}: {error}"))
}

impl Setup {
    fn new(workers: usize) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let workers: Vec<_> = (0..workers).map(|_| Worker::start(folder.path(), "127.0.0.1:0", &[])).collect();
        let (cluster, config) = (
            Cluster::new(workers.iter().map(|worker| &worker.url), Access::default()),
            SessionConfig::new().with_target_partitions(3),
        );
        let ours = SessionContext::new_with_config(cluster.unwrap().configure(config.clone()));
        datafusion_bwd::enable(&ours);
        Self { workers, folder, ours, stock: SessionContext::new_with_config(config) }
    }

    fn path(&self, name: &str) -> String {
        self.folder.path().join(name).display().to_string()
    }

    /// Writes file number `part` of `t`, with `rows` rows.
    async fn write(&self, part: usize, rows: usize) {
        let select = format!(
            "SELECT value AS id, value * 7919 % 1000 AS v, CAST(value % 7 AS DECIMAL(9, 2)) AS d, 'k' || (value % 3) AS k, \
             'row ' || value AS note, to_timestamp(value * 60) AS at FROM range({}, {})",
            part * 1_000_000,
            part * 1_000_000 + rows
        );
        sql(&self.stock, &format!("COPY ({select}) TO '{}'", self.path(&format!("t/{part}.parquet")))).await;
    }

    async fn open(&self, table: &str) {
        self.both(&format!("CREATE EXTERNAL TABLE {table} STORED AS PARQUET LOCATION '{}/'", self.path(table))).await;
        sql(&self.ours, &format!("SELECT * FROM bwd_decompose('{table}')")).await;
    }

    async fn with_table(workers: usize, rows: usize) -> Self {
        let this = Self::new(workers);
        for part in 0..6 {
            this.write(part, rows).await;
        }
        this.open("t").await;
        this
    }

    async fn both(&self, query: &str) {
        assert_eq!(sql(&self.ours, query).await, sql(&self.stock, query).await, "{query}");
    }
}

const SHARES: &str = "SELECT rows FROM bwd_columns() WHERE column_name = 'id'";

#[tokio::test(flavor = "multi_thread")]
async fn tpch_on_three_workers_equals_stock() {
    let (setup, suite) = (Setup::new(3), include_str!("../../benches/tpch.sql"));
    let tables = ["lineitem", "orders", "customer", "part", "partsupp", "supplier", "nation", "region"];
    for table in tables {
        let copy = format!("COPY (SELECT * FROM tpch('{table}', 0.02)) TO '{table}/' STORED AS PARQUET");
        let (success, text) = printed(bwd(setup.folder.path(), &["-b", "1024", "-c", &copy]).output());
        assert!(success, "{text}");
        setup.open(table).await;
    }
    let queries: Vec<_> = suite.split(';').filter(|statement| statement.contains("-- Q")).collect();
    let mut shuffled = 0;
    for query in &queries {
        setup.both(query).await;
        shuffled +=
            usize::from(sql(&setup.ours, &format!("EXPLAIN ANALYZE {query}")).await.contains("NetworkShuffleExec"));
    }
    assert!(queries.len() == 22 && shuffled > 5, "{shuffled}");
}

#[tokio::test(flavor = "multi_thread")]
async fn any_query_runs_on_one_worker_and_on_three() {
    for workers in [1, 3] {
        let setup = Setup::with_table(workers, 5000).await;
        for query in [
            "SELECT k, count(*), avg(d), avg(v), min(k), max(at), count(DISTINCT v) FROM t WHERE v > 10 GROUP BY k ORDER BY k",
            "SELECT k, round(stddev(v), 6), round(var_pop(d), 6), bool_or(v > 90), bool_and(v > 0) FROM t GROUP BY k ORDER BY k",
            "SELECT median(v), approx_distinct(k) FROM t",
            "SELECT count(*), sum(v), avg(d), max(id) FROM t WHERE v < 0",
            "SELECT k, v % 2, median(d) FROM t GROUP BY ROLLUP (k, v % 2) ORDER BY 1, 2",
            "SELECT k, v % 2, count(*), avg(d), max(at) FROM t GROUP BY CUBE (k, v % 2) ORDER BY 1, 2, 3",
            "SELECT id, note FROM t WHERE k <> 'k1' ORDER BY v DESC, id LIMIT 5 OFFSET 2",
            "SELECT count(*) FROM (SELECT * FROM t LIMIT 7)",
            "SELECT sum(n) FROM (SELECT count(*) FILTER (WHERE d = 1) OVER (PARTITION BY v ORDER BY id) AS n FROM t)",
            "SELECT count(*) FROM t GROUP BY GROUPING SETS (())",
            "SELECT count(*) FROM t WHERE arrow_cast(v, 'Float16') < arrow_cast(3.5, 'Float16')",
            "SELECT count(*) FROM (SELECT id FROM t UNION SELECT v FROM t)",
            "SELECT count(*) FROM t WHERE id NOT IN (SELECT v FROM t WHERE v > 5)",
            "SELECT count(*), sum(v - (SELECT min(id) + 1 FROM t)) FROM t WHERE v > (SELECT avg(v) FROM t)",
            "SELECT count(*), count(b.id) FROM t a FULL JOIN t b ON a.v = b.id",
            "CREATE TABLE local AS SELECT id FROM t WHERE v = 3",
            "SELECT sum(v) FROM t JOIN local USING (id)",
            "WITH RECURSIVE r(n) AS (SELECT 1 UNION ALL SELECT id FROM r JOIN t ON id = n + 1 WHERE id < 4) SELECT sum(n) FROM r",
            "SET datafusion.execution.time_zone = '+05:00'",
            "SELECT min(to_timestamp(id)), count(*) FROM t WHERE date_part('hour', to_timestamp(id)) = 5",
        ] {
            setup.both(query).await;
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn each_worker_runs_its_share_on_its_device_until_the_table_is_dropped() {
    let setup = Setup::with_table(3, 1000).await;
    assert_eq!(sql(&setup.ours, SHARES).await, "2000; 2000; 2000");
    for setting in ["devices = 'portable'", "min_device_rows = 0", "require_device = true"] {
        sql(&setup.ours, &format!("SET bwd.{setting}")).await;
    }
    assert_eq!(
        sql(&setup.ours, "SELECT device_bits FROM bwd_decompose('t', 'v=4') WHERE column_name = 'v'").await,
        "4; 4; 4"
    );
    let query = "SELECT sum(d) FROM t WHERE v < 333";
    setup.both(query).await;
    let plan = sql(&setup.ours, &format!("EXPLAIN ANALYZE {query}")).await;
    let mut urls: Vec<_> = setup.workers.iter().map(|worker| &worker.url).collect();
    urls.sort();
    for (task, url) in urls.into_iter().enumerate() {
        let line = plan.lines().find(|line| line.contains(url)).unwrap();
        let metrics = [format!("device_rows={{{task}:2.00 K}}"), format!("output_rows={{{task}:1}}")];
        assert!(metrics.iter().all(|metric| line.contains(metric)), "{plan}");
    }

    let holders = "SELECT count(*) FROM bwd_devices() WHERE worker IS NOT NULL AND used_bytes > 0";
    assert_eq!(sql(&setup.ours, holders).await, "3");
    sql(&setup.ours, "DROP TABLE t").await;
    let released = async {
        while sql(&setup.ours, holders).await != "0" {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), released).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn changed_files_show_in_the_next_query() {
    let (setup, count) = (Setup::with_table(2, 100).await, "SELECT count(*) FROM t WHERE v >= 0");
    setup.write(6, 7).await;
    assert_eq!(sql(&setup.ours, count).await, "607");
    setup.write(0, 50).await;
    std::fs::remove_file(setup.path("t/1.parquet")).unwrap();
    assert_eq!(sql(&setup.ours, count).await, "457");
    sql(&setup.ours, "INSERT INTO t SELECT * FROM t WHERE id < 3").await;
    assert_eq!(sql(&setup.ours, count).await, "460");

    std::fs::write(setup.path("t/2.parquet"), "cut short").unwrap();
    let error = try_sql(&setup.ours, count).await.unwrap_err().to_string();
    assert!(error.contains("2.parquet") && error.contains("on worker http://127.0.0.1:"), "{error}");
    setup.write(2, 1).await;
    // The failed query's other tasks were dropped midway, and must hold nothing up.
    assert_eq!(tokio::time::timeout(Duration::from_secs(45), sql(&setup.ours, count)).await.unwrap(), "361");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_table_may_start_without_files_and_keeps_its_sessions_csv_defaults() {
    let setup = Setup::new(2);
    let create = format!("CREATE EXTERNAL TABLE c(a INT) STORED AS CSV LOCATION '{}/'", setup.path("c"));
    let insert = "INSERT INTO c VALUES (1), (2)";
    for statement in ["SET datafusion.catalog.has_header = false", &create, "SELECT * FROM bwd_decompose('c')", insert]
    {
        sql(&setup.ours, statement).await;
    }
    assert_eq!(sql(&setup.ours, "SELECT sum(a) FROM c").await, "3");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_worker_dies_during_a_query_and_comes_back() {
    let mut setup = Setup::with_table(3, 50_000).await;
    // More than the buffers on the way can hold, so that every worker is still sending.
    sql(&setup.ours, "SET distributed.worker_connection_buffer_budget_bytes = 1").await;
    sql(&setup.ours, "SET distributed.compression = 'none'").await;
    let mut batches = setup.ours.sql("SELECT * FROM t").await.unwrap().execute_stream().await.unwrap();
    batches.next().await.unwrap().unwrap();
    setup.workers[1].kill();
    let (error, url) =
        (batches.try_collect::<Vec<_>>().await.map(drop).unwrap_err().to_string(), setup.workers[1].url.clone());
    assert!(error.contains(&format!("worker {url} cannot be reached")), "{error}");

    let query = "SELECT count(*), sum(id) FROM t WHERE v < 500";
    setup.both(query).await;
    assert_eq!(sql(&setup.ours, SHARES).await, "150000; 150000");
    setup.workers[1] = Worker::start(setup.folder.path(), url.trim_start_matches("http://"), &[]);
    let refilled = async {
        while sql(&setup.ours, SHARES).await != "100000; 100000; 100000" {
            setup.both(query).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(60), refilled).await.unwrap();
    setup.both(query).await;

    setup.workers.iter_mut().for_each(Worker::kill);
    assert!(try_sql(&setup.ours, query).await.unwrap_err().to_string().contains("no worker is up"));
}

#[test]
fn a_full_worker_gives_up_the_shares_of_other_shells() {
    let folder = tempfile::tempdir().unwrap();
    let rows = "COPY (SELECT value * 7046029254386353131 AS v FROM range(200000)) TO 'rows.parquet'";
    assert!(printed(bwd(folder.path(), &["-c", rows]).output()).0);
    let worker = Worker::start(folder.path(), "127.0.0.1:0", &["--memory-limit", "2M"]);
    let load = |name| {
        format!("CREATE EXTERNAL TABLE {name} STORED AS PARQUET LOCATION 'rows.parquet'; FROM bwd_decompose('{name}');")
    };
    let shell = |script: String| printed(bwd(folder.path(), &["--workers", &worker.url, "-c", &script]).output());
    assert!(shell(load("a")).0 && shell(load("b")).0);
    assert_says(shell(load("c") + &load("d")), Err("Resources exhausted"));
}

#[test]
fn the_guides_sql_runs() {
    let setup = Setup::new(2);
    let example = include_str!("../../docs/cluster.md").split("```sql").nth(1).unwrap().split("```").next().unwrap();
    let files = "COPY (SELECT value AS lat, value AS fare FROM range(99)) TO 'trip_files/' STORED AS PARQUET";
    let workers = format!("{},{}", setup.workers[0].url, setup.workers[1].url);
    let (success, text) = printed(bwd(setup.folder.path(), &["--workers", &workers, "-c", files, example]).output());
    assert!(success && text.matches("BwdShareExec").count() == 2, "{text}");
}

/// Sums a column of a CSV table at `location`, through the shell.
fn count_in_shell(folder: &Path, location: &str, arguments: &[&str]) -> (bool, String) {
    let script = format!(
        "CREATE EXTERNAL TABLE t(a INT, b INT) STORED AS CSV LOCATION '{location}' OPTIONS ('format.delimiter' ';'); \
         SELECT * FROM bwd_decompose('t') LIMIT 1; SELECT sum(b) * 1111 FROM t"
    );
    printed(bwd(folder, arguments).args(["-q", "-c", &script]).output())
}

fn folders_of_csv(names: &[&str]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for name in names {
        std::fs::create_dir(folder.path().join(name)).unwrap();
        std::fs::write(folder.path().join(name).join("rows.csv"), "a;b\r\n1;3\r\n2;4\r\n").unwrap();
    }
    folder
}

fn assert_says((success, text): (bool, String), expected: Result<(), &str>) {
    assert!(success == expected.is_ok() && text.contains(expected.err().unwrap_or("7777")), "{text}");
}

#[test]
fn a_worker_reads_only_where_it_is_allowed() {
    let folder = folders_of_csv(&["open", "open-not", "linked"]);
    let root = folder.path();
    std::os::unix::fs::symlink(root.join("open-not/rows.csv"), root.join("linked/other.csv")).unwrap();
    let named = Worker::start(root, "127.0.0.1:0", &["--allow", "open", "--allow", "linked"]);
    let by_default = Worker::start(&root.join("open"), "127.0.0.1:0", &[]);
    for worker in [named, by_default] {
        assert_says(count_in_shell(root, "open/", &["--workers", &worker.url]), Ok(()));
        for location in ["open-not/", "open/../open-not/rows.csv", "linked/"] {
            assert_says(
                count_in_shell(root, location, &["--workers", &worker.url]),
                Err("outside the worker's allowed locations"),
            );
        }
    }
}

#[test]
fn a_worker_wants_its_token_and_offers_tls() {
    let folder = folders_of_csv(&["t"]);
    let root = folder.path();
    assert_says(printed(bwd(root, &["worker", "--listen", "0.0.0.0:0"]).output()), Err("needs a token"));

    let identity = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    std::fs::write(root.join("cert.pem"), identity.cert.pem()).unwrap();
    std::fs::write(root.join("key.pem"), identity.signing_key.serialize_pem()).unwrap();
    let worker =
        Worker::start(root, "127.0.0.1:0", &["--token", "right", "--tls-cert", "cert.pem", "--tls-key", "key.pem"]);
    let shell = |arguments: &[&str]| count_in_shell(root, "t/", &[&["--workers", &worker.url], arguments].concat());
    assert_says(shell(&["--tls-ca", "cert.pem", "--token", "right"]), Ok(()));
    assert_says(shell(&["--tls-ca", "cert.pem", "--token", "wrong"]), Err("the token is wrong or missing"));
    assert_says(shell(&["--tls-ca", "cert.pem"]), Err("the token is wrong or missing"));
    assert_says(shell(&["--token", "right"]), Err("cert"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_worker_reads_an_object_store_only_where_allowed() {
    let (bucket, store) = (ObjectStoreUrl::parse("memory://bucket").unwrap(), Arc::new(InMemory::new()));
    let stock = SessionContext::new();
    stock.register_object_store(bucket.as_ref(), store.clone());
    let worker = datafusion_bwd::cluster::Worker::new(&stock, Access::default()).allow("memory://bucket/open").unwrap();
    let (address, serving) = worker.listen(([127, 0, 0, 1], 0).into()).unwrap();
    tokio::spawn(serving);
    let cluster = Cluster::new([address.to_string()], Access::default()).unwrap();
    let ours = SessionContext::new_with_config(cluster.configure(SessionConfig::new()));
    ours.register_object_store(bucket.as_ref(), store);
    datafusion_bwd::enable(&ours);

    for table in ["open", "opened"] {
        sql(&stock, &format!("COPY (SELECT value AS v FROM range(1000)) TO '{bucket}{table}/0.parquet'")).await;
        sql(&ours, &format!("CREATE EXTERNAL TABLE {table} STORED AS PARQUET LOCATION '{bucket}{table}/'")).await;
    }
    assert_eq!(sql(&ours, "SELECT rows FROM bwd_decompose('open') WHERE worker IS NOT NULL").await, "1000");
    assert_eq!(sql(&ours, "SELECT sum(v) FROM open WHERE v < 100").await, "4950");
    let refused = try_sql(&ours, "SELECT * FROM bwd_decompose('opened')").await.unwrap_err();
    assert!(refused.to_string().contains("outside the worker's allowed locations"), "{refused}");
}
