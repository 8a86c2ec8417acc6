//! DataFusion's own `.slt` files, run from its crate's folder with every in-memory table decomposed.
//!
//! Each file runs on stock first. Every record that passes there has to pass here, but for those
//! that show plans, or list the settings or table functions, to which we add.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use datafusion::catalog::TableFunctionArgs;
use datafusion::datasource::MemTable;
use datafusion::prelude::{SessionContext, lit};
use datafusion_bwd::Settings;
use datafusion_sqllogictest::{
    DFColumnType, DFOutput, DFSqlLogicTestError, TestContext, read_dir_recursive, setup_scratch_dir,
};
use futures::FutureExt;
use sqllogictest::{AsyncDB, Record};

use crate::sql_files::{output, runner};
use crate::support::{Run, assert_passes, child, is_child, on_cpu, preferring_device};

#[derive(Clone)]
struct Engine {
    context: SessionContext,
    is_spark: bool,
    split: Option<&'static str>,
    reached: Arc<AtomicBool>,
}

impl Engine {
    async fn decompose_new_tables(&self, split: &str) {
        let state = self.context.state();
        let defaults = &state.config_options().catalog;
        let Some(schema) = self
            .context
            .catalog(&defaults.default_catalog)
            .and_then(|catalog| catalog.schema(&defaults.default_schema))
        else {
            return;
        };
        for name in schema.table_names() {
            if schema.table(&name).await.ok().flatten().is_some_and(|table| table.is::<MemTable>()) {
                // Not through SQL, which would look the function's name up as a table; one file forbids that.
                let arguments = [lit(format!("\"{}\"", name.replace('"', "\"\""))), lit(split)];
                let function = self.context.table_function("bwd_decompose").unwrap();
                let call =
                    function.create_table_provider_with_args(TableFunctionArgs::new(&arguments, &state)).unwrap();
                if let Err(error) = Run::of(self.context.read_table(call).unwrap()).await {
                    // One file's schema cannot be changed.
                    assert!(error.to_string().contains("does not support deregistering"), "{error}");
                }
            }
        }
    }
}

#[async_trait::async_trait]
impl AsyncDB for Engine {
    type Error = DFSqlLogicTestError;
    type ColumnType = DFColumnType;

    async fn run(&mut self, sql: &str) -> Result<DFOutput, Self::Error> {
        if let Some(split) = self.split {
            self.decompose_new_tables(split).await;
        }
        let run = Run::sql(&self.context, sql).await?;
        self.reached.store(
            ["BwdScanExec", "BwdAggregateExec", "BwdTopKExec", "BwdJoinExec"].iter().any(|name| run.has(name)),
            Ordering::Relaxed,
        );
        output(&run, self.is_spark)
    }

    fn engine_name(&self) -> &str {
        "DataFusion"
    }

    async fn shutdown(&mut self) {}
}

/// For each record: why it failed, if it did, and whether it reached one of our operators.
async fn outcomes(
    relative: &Path,
    records: &[Record<DFColumnType>],
    ours: Option<(Settings, &'static str)>,
) -> Vec<(Option<String>, bool)> {
    // Some files' set-up needs test data that the crate does not ship.
    let Ok(Some(test)) =
        std::panic::AssertUnwindSafe(TestContext::try_new_for_test_file(relative)).catch_unwind().await
    else {
        return Vec::new();
    };
    setup_scratch_dir(relative).unwrap();
    let context = test.session_ctx().clone();
    if let Some((settings, _)) = &ours {
        context.state_ref().write().config_mut().options_mut().extensions.insert(settings.clone());
        datafusion_bwd::enable(&context);
    }
    let engine = Engine {
        context,
        is_spark: relative.starts_with("spark"),
        split: ours.map(|(_, split)| split),
        reached: Arc::default(),
    };
    let (mut runner, mut outcomes) = (runner(engine.clone()), Vec::new());
    runner.add_label("Datafusion");
    for record in records {
        let failure = match std::panic::AssertUnwindSafe(runner.run_async(record.clone())).catch_unwind().await {
            Ok(result) => result.err().map(|error| error.display(false).to_string()),
            Err(_) => Some(format!("a panic in {record}")),
        };
        outcomes.push((failure, engine.reached.swap(false, Ordering::Relaxed)));
    }
    outcomes
}

fn is_compared(record: &Record<DFColumnType>) -> bool {
    let (Record::Query { sql, .. } | Record::Statement { sql, .. }) = record else { return false };
    let sql = sql.to_lowercase();
    let shows_settings = sql.starts_with("show all") || (sql.contains("df_settings") && !sql.contains("where"));
    !(sql.split_whitespace().any(|word| word == "explain") || shows_settings || sql.contains("function_type = 'table'"))
}

fn test_files() -> PathBuf {
    let metadata = Command::new(env!("CARGO")).args(["metadata", "--format-version=1", "--locked"]).output().unwrap();
    let metadata: serde_json::Value = serde_json::from_slice(&metadata.stdout).unwrap();
    let package = metadata["packages"]
        .as_array()
        .unwrap()
        .iter()
        .find(|package| package["name"] == "datafusion-sqllogictest")
        .unwrap();
    Path::new(package["manifest_path"].as_str().unwrap()).with_file_name("test_files")
}

/// The files write to `test_files/scratch`, so they run in a folder of links to them.
fn run_in_linked_folder() {
    let (source, folder) = (test_files(), tempfile::tempdir().unwrap());
    let root = folder.path().join("datafusion/sqllogictest");
    std::fs::create_dir_all(root.join("test_files")).unwrap();
    std::os::unix::fs::symlink(source.with_file_name("data"), root.join("data")).unwrap();
    for entry in std::fs::read_dir(&source).unwrap().map(Result::unwrap).filter(|entry| entry.file_name() != "scratch")
    {
        std::os::unix::fs::symlink(entry.path(), root.join("test_files").join(entry.file_name())).unwrap();
    }
    let printed = assert_passes(child().current_dir(root).env("RUST_MIN_STACK", "67108864").output());
    printed.lines().filter(|line| line.contains("reached our operators")).for_each(|line| println!("{line}"));
}

#[tokio::test]
async fn passes_whatever_stock_passes() {
    if !is_child() {
        return run_in_linked_folder();
    }
    let only = std::env::var("BWD_TEST_FILE").unwrap_or_default();
    let mut files = read_dir_recursive("test_files").unwrap();
    files.retain(|file| {
        file.extension().is_some_and(|extension| extension == "slt") && file.to_string_lossy().contains(&only)
    });
    let (mut queries, mut reached, mut failures) = (0, 0, Vec::new());
    for file in &files {
        let (relative, records) = (file.strip_prefix("test_files").unwrap(), sqllogictest::parse_file(file).unwrap());
        let stock = outcomes(relative, &records, None).await;
        for (pass, ours) in [(on_cpu(), "*=auto"), (preferring_device(), "*=2")].into_iter().enumerate() {
            let outcomes = outcomes(relative, &records, Some(ours)).await;
            for ((record, (failure, was_reached)), _) in records
                .iter()
                .zip(&outcomes)
                .zip(&stock)
                .filter(|((record, _), stock)| is_compared(record) && stock.0.is_none())
            {
                let is_query = pass == 0 && matches!(record, Record::Query { .. });
                (queries, reached) = (queries + usize::from(is_query), reached + usize::from(is_query && *was_reached));
                failures.extend(failure.clone());
            }
            if !outcomes.iter().any(|(_, reached)| *reached) {
                break;
            }
        }
    }
    println!("{} files, {queries} queries that pass on stock, {reached} of which reached our operators", files.len());
    assert!(failures.is_empty(), "{} failures:\n{}", failures.len(), failures.join("\n"));
    assert!(reached > if only.is_empty() { 3000 } else { 0 });
}
