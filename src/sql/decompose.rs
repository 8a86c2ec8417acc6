//! Replaces a table in its catalog by its decomposed form.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::config::CatalogOptions;
use datafusion::common::{Result, TableReference, exec_err, plan_datafusion_err, plan_err};
use datafusion::execution::SessionState;
use datafusion::logical_expr::TableType;

use super::decomposed::Decomposed;
use super::replacements::Replacements;
use crate::plan::Split;

pub(super) async fn decompose(
    state: &SessionState,
    name: &str,
    split: &Split,
    replacements: &Replacements,
) -> Result<RecordBatch> {
    let options = state.config_options();
    let reference = TableReference::parse_str_normalized(name, !options.sql_parser.enable_ident_normalization);
    let table = replace(state, &reference, split, replacements)
        .await
        .map_err(|error| error.context(format!("cannot decompose '{name}'")))?;
    // The source may have been let go just now, and this frees its rows.
    replacements.forget_unused();
    table.refresh(None).await?;
    let full = reference.resolve(&options.catalog.default_catalog, &options.catalog.default_schema);
    table.describe(&shown_name([&full.catalog, &full.schema, &full.table], &options.catalog), state).await
}

/// A table's name in reports, from its catalog's, its schema's and its own.
pub(super) fn shown_name(parts @ [catalog, schema, table]: [&str; 3], defaults: &CatalogOptions) -> String {
    if catalog == defaults.default_catalog && schema == defaults.default_schema {
        table.into()
    } else {
        parts.join(".")
    }
}

async fn replace(
    state: &SessionState,
    reference: &TableReference,
    split: &Split,
    replacements: &Replacements,
) -> Result<Decomposed> {
    let missing = || plan_datafusion_err!("there is no such table; CREATE EXTERNAL TABLE makes one of files");
    let (schema, name) = (state.schema_for_ref(reference.clone()).map_err(|_| missing())?, reference.table());
    let _turn = replacements.turn.lock().await;
    let source = if schema.table_exist(name) { schema.table(name).await? } else { None };
    let source = source.ok_or_else(missing)?;
    let table = match Decomposed::of(&source).or_else(|| replacements.of(&source)) {
        Some(table) => table.resplit(split, state).await.map(|()| table)?,
        None if source.table_type() == TableType::View => {
            return plan_err!("it is a view, whose changes cannot be followed; decompose the tables that it reads");
        }
        None => Decomposed::new(&*source, &reference.to_string(), split, state).await?,
    };
    if Decomposed::of(&source).is_some() {
        return Ok(table);
    } else if !schema.table(name).await?.is_some_and(|current| Arc::ptr_eq(&current, &source)) {
        return exec_err!("it was dropped or replaced while it was being read");
    }
    schema.deregister_table(name)?;
    if let Err(error) = schema.register_table(name.into(), table.provider()) {
        return schema.register_table(name.into(), source).and(Err(error));
    }
    replacements.add(&source, table.clone());
    Ok(table)
}
