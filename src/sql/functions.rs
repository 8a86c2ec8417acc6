//! The table functions. They only check their arguments when planned, and act when executed.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::compute::concat_batches;
use datafusion::catalog::{TableFunctionArgs, TableFunctionImpl, TableProvider};
use datafusion::common::{Result, plan_datafusion_err};
use datafusion::execution::SessionState;
use datafusion::prelude::SessionConfig;
use futures::future::try_join_all;

use super::decompose::{decompose, shown_name};
use super::decomposed::{Decomposed, all_devices, report_schema};
use super::replacements::Replacements;
use crate::plan::{Command, Split, bounds, bounds_schema, columns_schema, debug_by_name, devices_schema};
use crate::table::settle_all;

/// Makes the command for a call's arguments. `None` where their number is wrong.
type MakeCommand = dyn Fn(&[&str], &SessionConfig) -> Result<Option<Command>> + Send + Sync;

struct Function {
    usage: &'static str,
    plan: Box<MakeCommand>,
}

debug_by_name!(Function);

impl TableFunctionImpl for Function {
    fn call_with_args(&self, arguments: TableFunctionArgs) -> Result<Arc<dyn TableProvider>> {
        let strings: Option<Vec<_>> =
            arguments.exprs().iter().map(|argument| argument.as_literal()?.try_as_str()?).collect();
        let command = strings.map(|strings| (self.plan)(&strings, arguments.session().config())).transpose()?.flatten();
        Ok(Arc::new(command.ok_or_else(|| plan_datafusion_err!("wrong arguments; the form is {}", self.usage))?))
    }
}

pub(super) fn register(state: &mut SessionState, replacements: Arc<Replacements>) {
    let mut add = |name, usage, plan: Box<MakeCommand>| state.register_udtf(name, Arc::new(Function { usage, plan }));
    add(
        "bwd_decompose",
        "bwd_decompose('table' [, 'column=BITS, *=BITS'])",
        Box::new(move |arguments, config| {
            let (name, split) = match arguments {
                [name] => (name.to_string(), Split::default()),
                [name, split] => (name.to_string(), split.parse()?),
                _ => return Ok(None),
            };
            let call = Arc::new((name, split, Arc::clone(&replacements)));
            Ok(Some(Command::new("bwd_decompose", report_schema(columns_schema(), config), move |state| {
                let call = Arc::clone(&call);
                async move { decompose(&state, &call.0, &call.1, &call.2).await }
            })))
        }),
    );
    add(
        "bwd_columns",
        "bwd_columns()",
        Box::new(|arguments, config| {
            Ok(arguments
                .is_empty()
                .then(|| Command::new("bwd_columns", report_schema(columns_schema(), config), all_columns)))
        }),
    );
    add(
        "bwd_devices",
        "bwd_devices()",
        Box::new(|arguments, config| {
            Ok(arguments
                .is_empty()
                .then(|| Command::new("bwd_devices", report_schema(devices_schema(), config), all_devices)))
        }),
    );
    add(
        "bwd_bounds",
        "bwd_bounds('SELECT count(*), sum(x) FROM t WHERE ...')",
        Box::new(|arguments, _| {
            let [query] = arguments else { return Ok(None) };
            let query: Arc<str> = (*query).into();
            Ok(Some(Command::new("bwd_bounds", bounds_schema(), move |state| {
                let query = Arc::clone(&query);
                async move { bounds(&state, &query).await }
            })))
        }),
    );
}

/// The columns of every decomposed table in the session's catalogs.
async fn all_columns(state: Arc<SessionState>) -> Result<RecordBatch> {
    let (catalogs, defaults, mut tables) = (state.catalog_list(), &state.config_options().catalog, Vec::new());
    for (catalog_name, catalog) in
        catalogs.catalog_names().into_iter().filter_map(|name| catalogs.catalog(&name).map(|catalog| (name, catalog)))
    {
        for (schema_name, schema) in
            catalog.schema_names().into_iter().filter_map(|name| catalog.schema(&name).map(|schema| (name, schema)))
        {
            for name in schema.table_names() {
                if let Some(table) = schema.table(&name).await?.as_ref().and_then(Decomposed::of) {
                    tables.push((shown_name([&catalog_name, &schema_name, &name], defaults), table));
                }
            }
        }
    }
    tables.sort_by(|a, b| a.0.cmp(&b.0));
    for (_, table) in &tables {
        // A file that cannot be read fails the queries on its table, not this list.
        let _ = table.refresh(Some(&*state)).await;
    }
    settle_all().await;
    let batches = try_join_all(tables.iter().map(|(name, table)| table.describe(name, &state))).await?;
    Ok(concat_batches(&report_schema(columns_schema(), state.config()), &batches)?)
}
