//! What the tests share.

use std::ffi::OsString;
use std::process::Command;
use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::util::display::{ArrayFormatter, FormatOptions};
use datafusion::common::Result;
use datafusion::physical_plan::{ExecutionPlan, collect};
use datafusion::prelude::{DataFrame, SessionConfig, SessionContext};
use datafusion_bwd::Settings;

/// As it was at the start: some OpenCL loaders cut up their variables in place.
static ENVIRONMENT: LazyLock<Vec<(OsString, OsString)>> = LazyLock::new(|| std::env::vars_os().collect());

pub fn test_devices() -> String {
    LazyLock::force(&ENVIRONMENT);
    std::env::var("BWD_TEST_DEVICES").unwrap_or_else(|_| "all".into())
}

/// A number from the environment, for longer runs than CI's.
pub fn knob(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

pub fn on_cpu() -> Settings {
    LazyLock::force(&ENVIRONMENT);
    Settings::default().with_devices("none")
}

pub fn preferring_device() -> Settings {
    Settings::default().with_devices(test_devices()).with_min_device_rows(0)
}

pub fn on_device() -> Settings {
    preferring_device().with_require_device(true)
}

pub fn stock() -> SessionContext {
    SessionContext::new_with_config(SessionConfig::new().with_target_partitions(4))
}

pub fn session(settings: Settings) -> SessionContext {
    let config = SessionConfig::new().with_target_partitions(4).with_information_schema(true);
    let context = SessionContext::new_with_config(config.with_option_extension(settings));
    datafusion_bwd::enable(&context);
    context
}

pub fn cells(batches: &[RecordBatch]) -> Vec<Vec<String>> {
    let options = FormatOptions::new().with_null("NULL").with_display_error(true);
    let rows = batches.iter().flat_map(|batch| {
        let columns: Vec<_> =
            batch.columns().iter().map(|column| ArrayFormatter::try_new(column, &options).unwrap()).collect();
        (0..batch.num_rows()).map(move |row| columns.iter().map(|column| column.value(row).to_string()).collect())
    });
    rows.collect()
}

/// A query's result, and the plan that ran.
pub struct Run {
    pub batches: Vec<RecordBatch>,
    pub plan: Arc<dyn ExecutionPlan>,
}

impl Run {
    pub async fn of(frame: DataFrame) -> Result<Self> {
        let context = Arc::new(frame.task_ctx());
        let plan = frame.create_physical_plan().await?;
        Ok(Self { batches: collect(Arc::clone(&plan), context).await?, plan })
    }

    pub async fn sql(context: &SessionContext, sql: &str) -> Result<Self> {
        Self::of(context.sql(sql).await?).await
    }

    /// The values, with spaces between columns and semicolons between rows.
    pub fn text(&self) -> String {
        cells(&self.batches).iter().map(|row| row.join(" ")).collect::<Vec<_>>().join("; ")
    }

    fn operators(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        let (mut all, mut next) = (vec![&self.plan], 0);
        while let Some(&plan) = all.get(next) {
            all.extend(plan.children());
            next += 1;
        }
        all
    }

    pub fn has(&self, operator: &str) -> bool {
        self.operators().iter().any(|plan| plan.name() == operator)
    }

    pub fn metric(&self, name: &str) -> usize {
        self.metric_of("", name)
    }

    /// Summed over the operators whose names start with `prefix`.
    pub fn metric_of(&self, prefix: &str, name: &str) -> usize {
        let operators = self.operators().into_iter().filter(|plan| plan.name().starts_with(prefix));
        let values = operators.filter_map(|plan| plan.metrics()?.sum(|metric| metric.value().name() == name));
        values.map(|value| value.as_usize()).sum()
    }

    pub fn explain(&self) -> String {
        datafusion::physical_plan::displayable(&*self.plan).indent(true).to_string()
    }
}

pub async fn run(context: &SessionContext, sql: &str) -> Run {
    Run::sql(context, sql).await.unwrap_or_else(|error| panic!("{sql}: {error}"))
}

/// Runs statements that are separated by semicolons, and returns the last one's [`Run::text`].
pub async fn text(context: &SessionContext, sql: &str) -> String {
    let mut last = String::new();
    for statement in sql.split(';') {
        last = run(context, statement).await.text();
    }
    last
}

pub async fn number(context: &SessionContext, sql: &str) -> u64 {
    text(context, sql).await.parse().unwrap()
}

pub async fn assert_fails(context: &SessionContext, sql: &str, expected: &str) {
    match Run::sql(context, sql).await {
        Ok(run) => panic!("{sql} gave {}", run.text()),
        Err(error) => assert!(error.to_string().contains(expected), "{sql}: {error}"),
    }
}

/// A statement that makes `t(id, a, b)`, where `a` and `b` are spread evenly over 24 bits.
pub fn create_spread(table: &str, rows: usize) -> String {
    format!(
        "CREATE TABLE {table} AS SELECT value AS id, CAST(value * 10368889 % 16777216 AS INT) AS a, \
         CAST(value * 7654321 % 16777213 AS INT) AS b FROM range({rows})"
    )
}

const CHILD: &str = "BWD_TEST_CHILD";

pub fn is_child() -> bool {
    std::env::var_os(CHILD).is_some()
}

/// The running test again, in a new process.
pub fn child() -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command
        .args(["--exact", std::thread::current().name().unwrap(), "--nocapture"])
        .envs(ENVIRONMENT.clone())
        .env(CHILD, "1");
    command
}

pub fn assert_passes(output: std::io::Result<std::process::Output>) -> String {
    let output = output.unwrap();
    let printed = format!("{}{}", String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success() && printed.contains(" 1 passed"), "{}\n{printed}", output.status);
    printed
}

/// Devices belong to the process, so a test that changes them runs in one of its own.
/// Returns true in the parent, once the child has passed.
pub fn delegated(environment: &[(&str, &str)]) -> bool {
    !is_child() && !assert_passes(child().envs(environment.iter().copied()).output()).is_empty()
}
