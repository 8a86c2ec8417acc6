//! [`BwdTable`] as DataFusion sees it.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{Constraints, Result, SchemaExt, not_impl_err};
use datafusion::datasource::sink::DataSinkExec;
use datafusion::logical_expr::dml::InsertOp;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableType};
use datafusion::physical_plan::ExecutionPlan;

use super::BwdTable;
use super::changes::{Change, Sink};
use crate::table::Execution;

/// Whether only the physical planner can evaluate an expression.
pub(crate) fn needs_planner(expr: &Expr) -> Result<bool> {
    expr.exists(|node| {
        Ok(match node {
            Expr::ScalarFunction(function) => function.func.as_async().is_some(),
            _ => matches!(
                node,
                Expr::Exists(_)
                    | Expr::InSubquery(_)
                    | Expr::ScalarSubquery(_)
                    | Expr::SetComparison(_)
                    | Expr::OuterReferenceColumn(..)
            ),
        })
    })
}

/// A scan takes, and applies exactly, each filter that needs no planner and is `acceptable`.
pub(crate) fn push_down(filters: &[&Expr], acceptable: fn(&Expr) -> bool) -> Result<Vec<TableProviderFilterPushDown>> {
    use TableProviderFilterPushDown::{Exact, Unsupported};
    filters
        .iter()
        .map(|filter| Ok(if !needs_planner(filter)? && acceptable(filter) { Exact } else { Unsupported }))
        .collect()
}

impl BwdTable {
    /// A scan that does not first look for changes at the source.
    pub(crate) async fn scan_as_loaded(
        &self,
        session: &dyn Session,
        projection: Vec<usize>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let options =
            self.0.settings.in_session(session.config_options()).options(session.config().target_partitions());
        let execution = Execution::new(&self.0.table, options).await;
        Ok(Arc::new(self.plan_scan(execution, projection, filters, limit, session.execution_props())?))
    }
}

#[async_trait]
impl TableProvider for BwdTable {
    fn schema(&self) -> SchemaRef {
        Arc::clone(self.0.schema.inner())
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn constraints(&self) -> Option<&Constraints> {
        self.0.traits.constraints.as_ref()
    }

    fn get_table_definition(&self) -> Option<&str> {
        self.0.traits.definition.as_deref()
    }

    fn get_column_default(&self, column: &str) -> Option<&Expr> {
        self.0.traits.defaults.get(column)
    }

    /// What can be translated depends on the rows, so the scan takes every filter and sorts them then.
    fn supports_filters_pushdown(&self, filters: &[&Expr]) -> Result<Vec<TableProviderFilterPushDown>> {
        push_down(filters, |_| true)
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        self.refresh(Some(session)).await?;
        let projection = projection.cloned().unwrap_or_else(|| (0..self.0.schema.fields().len()).collect());
        self.scan_as_loaded(session, projection, filters, limit).await
    }

    async fn insert_into(
        &self,
        session: &dyn Session,
        input: Arc<dyn ExecutionPlan>,
        operation: InsertOp,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        if let Some(files) = &self.0.files {
            return files.listing.table.insert_into(session, input, operation).await;
        } else if operation != InsertOp::Append {
            return not_impl_err!("{operation} is not implemented for a table in memory");
        }
        self.refresh(Some(session)).await?;
        self.schema().logically_equivalent_names_and_types(&input.schema())?;
        Ok(Arc::new(DataSinkExec::new(input, Arc::new(Sink(self.clone())), None)))
    }

    async fn delete_from(&self, session: &dyn Session, filters: Vec<Expr>) -> Result<Arc<dyn ExecutionPlan>> {
        Change::plan(self, session, "DELETE", filters, None)
    }

    async fn update(
        &self,
        session: &dyn Session,
        assignments: Vec<(String, Expr)>,
        filters: Vec<Expr>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        Change::plan(self, session, "UPDATE", filters, Some(assignments))
    }

    async fn truncate(&self, session: &dyn Session) -> Result<Arc<dyn ExecutionPlan>> {
        Change::plan(self, session, "TRUNCATE", Vec::new(), None)
    }
}
