//! Runs the files in `sql_tests/` on the CPU and on a device, at several splits.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use datafusion::prelude::SessionContext;
use datafusion_bwd::Settings;
use datafusion_sqllogictest::{
    DFColumnType, DFOutput, DFSqlLogicTestError, convert_batches, convert_schema_to_types, df_value_validator,
    value_normalizer,
};
use sqllogictest::{AsyncDB, DBOutput, Runner, strict_column_validator};

use crate::support::{Run, on_cpu, on_device, session};

pub fn output(run: &Run, is_spark: bool) -> Result<DFOutput, DFSqlLogicTestError> {
    let types = convert_schema_to_types(run.plan.schema().fields());
    let rows = convert_batches(&run.plan.schema(), run.batches.clone(), is_spark)?;
    Ok(if rows.is_empty() && types.is_empty() {
        DBOutput::StatementComplete(0)
    } else {
        DBOutput::Rows { types, rows }
    })
}

pub fn runner<D: AsyncDB<ColumnType = DFColumnType> + Clone + Send>(
    engine: D,
) -> Runner<D, impl sqllogictest::MakeConnection<Conn = D>> {
    let mut runner = Runner::new(move || std::future::ready(Ok(engine.clone())));
    runner.with_column_validator(strict_column_validator);
    runner.with_normalizer(value_normalizer);
    runner.with_validator(df_value_validator);
    runner
}

/// Puts its split where a file says `$SPLIT`.
#[derive(Clone)]
struct Engine {
    context: SessionContext,
    split: String,
    device_rows: Arc<AtomicUsize>,
}

#[async_trait::async_trait]
impl AsyncDB for Engine {
    type Error = DFSqlLogicTestError;
    type ColumnType = DFColumnType;

    async fn run(&mut self, sql: &str) -> Result<DFOutput, Self::Error> {
        let run = Run::sql(&self.context, &sql.replace("$SPLIT", &self.split)).await?;
        assert_eq!(run.metric("fallbacks"), 0, "{}", run.explain());
        self.device_rows.fetch_add(run.metric("device_rows"), Ordering::Relaxed);
        output(&run, false)
    }

    async fn shutdown(&mut self) {}
}

/// Returns the rows that devices tested in each file.
async fn run_files(settings: Settings, bits: &str) -> Vec<usize> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("sql_tests");
    let mut device_rows = Vec::new();
    for file in std::fs::read_dir(if folder.exists() { folder } else { "sql_tests".into() }).unwrap() {
        let (path, engine) = (
            file.unwrap().path(),
            Engine { context: session(settings.clone()), split: format!("*={bits}"), device_rows: Arc::default() },
        );
        let mut runner = runner(engine.clone());
        runner.add_label(if format!("{settings:?}").contains("none") { "cpu" } else { "device" });
        runner.run_file_async(&path).await.unwrap_or_else(|error| panic!("at {bits} bits: {}", error.display(false)));
        device_rows.push(engine.device_rows.load(Ordering::Relaxed));
    }
    assert!(!device_rows.is_empty());
    device_rows
}

#[tokio::test(flavor = "multi_thread")]
async fn on_the_cpu() {
    assert!(run_files(on_cpu(), "auto").await.iter().all(|&rows| rows == 0));
}

#[tokio::test(flavor = "multi_thread")]
async fn on_a_device() {
    for bits in ["auto", "0", "1", "3", "8", "12", "33"] {
        assert!(run_files(on_device(), bits).await.iter().all(|&rows| rows > 0));
    }
}
