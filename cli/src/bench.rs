//! `bwd bench` and `bwd demo`: one script, with the extension and without.

use std::collections::HashMap;
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use datafusion::arrow::array::{AsArray, RecordBatch};
use datafusion::common::{Result, exec_err};
use datafusion::datasource::source_as_provider;
use datafusion::logical_expr::{LogicalPlan, WriteOp};
use datafusion::prelude::SessionContext;

use crate::answer::Answer;
use crate::script::{Kind, Statement, statements};
use crate::session;

pub struct Bench {
    pub json: bool,
    pub repeats: usize,
    pub stock_repeats: usize,
    pub export: Option<PathBuf>,
}

/// The runs of one query on one side; the first is the cold one.
#[derive(Clone)]
struct Runs {
    milliseconds: Vec<f64>,
    answers: Vec<Answer>,
    /// The exported folder of each table that the query reads.
    tables: HashMap<String, PathBuf>,
}

impl Runs {
    /// Of the warm runs, if there are any.
    fn median(&self) -> f64 {
        let mut warm = self.milliseconds[usize::from(self.milliseconds.len() > 1)..].to_vec();
        warm.sort_by(f64::total_cmp);
        warm[warm.len() / 2]
    }
}

async fn execute(context: &SessionContext, sql: &str) -> Result<Vec<RecordBatch>> {
    let batches = async { context.sql(sql).await?.collect().await };
    batches.await.map_err(|error| error.context(format!("while running {sql}")))
}

/// Runs a statement that is not timed.
async fn change(context: &SessionContext, sql: &str, enabled: bool) -> Result<()> {
    let changed = async {
        let mut plan = context.state().create_logical_plan(sql).await?;
        if let LogicalPlan::Dml(statement) = &mut plan {
            if source_as_provider(&statement.target)?.get_table_definition().is_some() {
                return exec_err!("the file runs twice, so it would change the table's files twice");
            } else if statement.op == WriteOp::Truncate && !enabled {
                // Stock's in-memory table has no TRUNCATE.
                statement.op = WriteOp::Delete;
            }
        }
        context.execute_logical_plan(plan).await?.collect().await.map(drop)
    };
    changed.await.map_err(|error| error.context(format!("while running {sql}")))
}

impl Bench {
    pub async fn run(&self, sql: &str, session: &session::Options) -> Result<()> {
        let statements = statements(sql)?;
        let ours = self.side(&statements, session.enabled(Arc::default())?, true).await?;
        let stock = self.side(&statements, session.stock(Arc::default())?, false).await?;
        let (mut out, mut different) = (std::io::stdout().lock(), 0);
        if !self.json {
            writeln!(
                out,
                "{:>10} {:>10} {:>8} {:>10}  {:<6} query",
                "bwd ms", "stock ms", "speed-up", "first ms", "same"
            )?;
        }
        for ((query, ours), stock) in
            statements.iter().filter(|statement| statement.kind == Kind::Query).zip(ours).zip(stock)
        {
            let same = ours.answers.iter().zip(&stock.answers).all(|(ours, stock)| ours.matches(stock));
            let (bwd_ms, stock_ms, first_ms) = (ours.median(), stock.median(), ours.milliseconds[0]);
            different += usize::from(!same);
            if self.json {
                let variants: Vec<_> = (0..=self.repeats).map(|repeat| query.text(repeat)).collect();
                let mut line = serde_json::json!({
                    "query": variants[0], "bwd_ms": bwd_ms, "stock_ms": stock_ms, "first_ms": first_ms, "same": same,
                    "name": query.name, "stock_first_ms": stock.milliseconds[0], "rows": ours.answers[0].rows,
                });
                if self.export.is_some() {
                    line["peer"] = serde_json::json!({ "variants": variants, "tables": stock.tables, "only_row": ours.answers[0].only_row });
                }
                writeln!(out, "{line}")?;
            } else {
                let (label, same) =
                    (query.name.clone().unwrap_or_else(|| query.text(0)), if same { "yes" } else { "NO" });
                writeln!(
                    out,
                    "{bwd_ms:>10.2} {stock_ms:>10.2} {:>7.1}x {first_ms:>10.2}  {same:<6} {label}",
                    stock_ms / bwd_ms
                )?;
            }
        }
        if different > 0 { exec_err!("{different} of the answers differ from stock DataFusion's") } else { Ok(()) }
    }

    async fn side(&self, statements: &[Statement], context: SessionContext, enabled: bool) -> Result<Vec<Runs>> {
        // On stock, a query that comes again under another split is the same work, and is timed once.
        let (mut all, mut timed, mut exported) = (Vec::new(), HashMap::<String, Runs>::new(), HashMap::new());
        for (index, statement) in statements.iter().enumerate() {
            match statement.kind {
                Kind::Extension if !enabled => {}
                Kind::Extension | Kind::Other => {
                    change(&context, &statement.text(0), enabled).await?;
                    timed.clear();
                    exported.clear();
                }
                Kind::Query => {
                    let mut runs = match timed.get(&statement.text(1)).filter(|_| !enabled) {
                        Some(runs) => runs.clone(),
                        None => self.time(statement, &context, enabled).await?,
                    };
                    if let Some(folder) = self.export.as_ref().filter(|_| !enabled) {
                        runs.tables =
                            export(&context, &statement.text(0), folder.join(index.to_string()), &mut exported).await?;
                    }
                    timed.insert(statement.text(1), runs.clone());
                    all.push(runs);
                }
            }
        }
        Ok(all)
    }

    /// A run covers parsing, planning and collecting the result.
    async fn time(&self, query: &Statement, context: &SessionContext, enabled: bool) -> Result<Runs> {
        let mut runs = Runs { milliseconds: Vec::new(), answers: Vec::new(), tables: HashMap::new() };
        for repeat in 0..=if enabled { self.repeats } else { self.stock_repeats } {
            let (sql, started) = (query.text(repeat), Instant::now());
            let batches = execute(context, &sql).await?;
            runs.milliseconds.push(started.elapsed().as_secs_f64() * 1e3);
            runs.answers.push(Answer::of(&batches)?);
            if enabled && repeat == 0 {
                // This waits for the kernel builds that the first run has started.
                execute(context, "SELECT * FROM bwd_devices()").await?;
            }
        }
        Ok(runs)
    }
}

/// Writes the tables of `sql` that are not among `exported` yet, and returns the folders of all of them.
async fn export(
    context: &SessionContext,
    sql: &str,
    folder: PathBuf,
    exported: &mut HashMap<String, PathBuf>,
) -> Result<HashMap<String, PathBuf>> {
    let (state, mut tables) = (context.state(), HashMap::new());
    for table in
        state.resolve_table_references(&state.sql_to_statement(sql, &state.config_options().sql_parser.dialect)?)?
    {
        let name = table.table().to_owned();
        if !exported.contains_key(&name) && context.table_exist(table.clone())? {
            let path = folder.join(exported.len().to_string());
            // A file for each partition keeps the rows in their order.
            let rows = context.table(table).await?.create_physical_plan().await?;
            context.write_parquet(rows, format!("{}/", path.display()), None).await?;
            exported.insert(name.clone(), path);
        }
        tables.extend(exported.get(&name).map(|path| (name.clone(), path.clone())));
    }
    Ok(tables)
}

pub async fn demo(session: &session::Options) -> Result<()> {
    let devices = execute(&session.enabled(Arc::default())?, "SELECT name FROM bwd_devices() WHERE in_use").await?;
    let names: Vec<_> = devices.iter().flat_map(|batch| batch.column(0).as_string::<i32>().iter().flatten()).collect();
    let place =
        if names.is_empty() { "the CPU (`bwd devices` says why there is no GPU)".into() } else { names.join(" and ") };
    writeln!(std::io::stdout(), "Making 20 million synthetic taxi trips, and querying them on {place}.\n")?;
    Bench { json: false, repeats: 5, stock_repeats: 5, export: None }.run(include_str!("demo.sql"), session).await
}
