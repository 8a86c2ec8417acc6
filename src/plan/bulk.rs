//! Selections on a [`BwdTable`] that need no session.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::Result;
use datafusion::execution::TaskContext;
use datafusion::execution::context::ExecutionProps;
use datafusion::logical_expr::Expr;
use datafusion::optimizer::simplify_expressions::{ExprSimplifier, SimplifyContext};
use datafusion::physical_plan::collect_partitioned;

use super::BwdTable;
use super::balance::balance;
use super::filter::Filter;
use super::scan::BwdScanExec;
use crate::table::Execution;

impl BwdTable {
    /// A scan without a session.
    async fn standalone_scan(&self, projection: Vec<usize>, filter: Option<Expr>) -> Result<BwdScanExec> {
        self.refresh(None).await?;
        let simplifier = ExprSimplifier::new(
            SimplifyContext::builder().with_schema(Arc::clone(&self.0.schema)).with_current_time().build(),
        );
        let filter = filter
            .map(|filter| simplifier.simplify(simplifier.coerce(balance(filter)?.data, &self.0.schema)?))
            .transpose()?;
        let execution = Execution::new(&self.0.table, self.0.settings.options(rayon::current_num_threads())).await;
        self.plan_scan(execution, projection, filter.as_slice(), None, &ExecutionProps::new())
    }

    async fn collect(scan: BwdScanExec) -> Result<Vec<RecordBatch>> {
        Ok(collect_partitioned(Arc::new(scan), Arc::new(TaskContext::default())).await?.concat())
    }

    /// The named columns of the rows for which `filter` is true, in the table's order.
    pub async fn select(&self, columns: &[&str], filter: Expr) -> Result<Vec<RecordBatch>> {
        let projection = columns.iter().map(|name| self.0.schema.inner().index_of(name)).collect::<Result<_, _>>()?;
        Self::collect(self.standalone_scan(projection, Some(filter)).await?).await
    }

    /// For how many rows `filter` is true.
    pub async fn count(&self, filter: Expr) -> Result<usize> {
        let scan = self.standalone_scan(Vec::new(), Some(filter)).await?;
        let Filter { execution, selection, leftovers, .. } = &*scan.filter;
        if !leftovers.is_empty() {
            return Ok(Self::collect(scan).await?.iter().map(RecordBatch::num_rows).sum());
        }
        scan.filter.begin()?;
        execution.count(selection, selection.rows_to_test()).await
    }

    /// All rows as Arrow again, in the table's order.
    pub async fn to_batches(&self) -> Result<Vec<RecordBatch>> {
        Self::collect(self.standalone_scan((0..self.0.schema.fields().len()).collect(), None).await?).await
    }
}
