//! Keeps DELETE and UPDATE to the rows that they name.
//!
//! DataFusion hands a table the filters that it finds in the optimized plan and drops the rest: a
//! contradiction, a subquery or a LIMIT arrives as no filter at all. Its in-memory table also changes
//! its rows while the statement is planned, under EXPLAIN too.

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Result, internal_datafusion_err, not_impl_err};
use datafusion::datasource::{MemTable, provider_as_source, source_as_provider};
use datafusion::execution::SessionState;
use datafusion::execution::context::QueryPlanner;
use datafusion::logical_expr::expr_rewriter::unnormalize_col;
use datafusion::logical_expr::{DmlStatement, Expr, LogicalPlan, TableType, WriteOp};
use datafusion::physical_plan::collect;

use super::replacements::Replacements;
use crate::plan::{BwdTable, Command, Plan, count_batch, count_schema, needs_planner};

#[derive(Debug)]
pub(super) struct GuardedPlanner {
    pub inner: Arc<dyn QueryPlanner + Send + Sync>,
    pub replacements: Arc<Replacements>,
}

#[async_trait]
impl QueryPlanner for GuardedPlanner {
    async fn create_physical_plan(&self, plan: &LogicalPlan, session: &dyn Session) -> Result<Plan> {
        let is_change = |node: &LogicalPlan| {
            matches!(node, LogicalPlan::Dml(DmlStatement { op: WriteOp::Delete | WriteOp::Update, .. }))
        };
        if !plan.exists(|node| Ok(is_change(node)))? {
            return self.inner.create_physical_plan(plan, session).await;
        }
        let guarded = plan.clone().transform_up(|node| match node {
            LogicalPlan::Dml(statement) if matches!(statement.op, WriteOp::Delete | WriteOp::Update) => {
                self.guard(statement).map(Transformed::yes)
            }
            other => Ok(Transformed::no(other)),
        });
        self.inner.create_physical_plan(&guarded?.data, session).await
    }
}

impl GuardedPlanner {
    fn guard(&self, mut statement: DmlStatement) -> Result<LogicalPlan> {
        let table =
            source_as_provider(&statement.target).ok().filter(|table| table.is::<MemTable>() || table.is::<BwdTable>());
        if let Some(table) = table {
            let Some(has_rows) = has_rows(&statement.input, &table)? else {
                return not_impl_err!(
                    "{} with a subquery, a join or a LIMIT is not supported, and nothing was changed; use a plain WHERE clause",
                    statement.op.name().to_uppercase()
                );
            };
            statement.target = provider_as_source(Arc::new(Deferred {
                table,
                has_rows,
                common: common_expressions(&statement.input)?,
                replacements: Arc::clone(&self.replacements),
            }));
        }
        Ok(LogicalPlan::Dml(statement))
    }
}

/// Whether a statement's input may have rows. `None` where its filters do not say which.
fn has_rows(input: &LogicalPlan, table: &Arc<dyn TableProvider>) -> Result<Option<bool>> {
    for expr in input.expressions() {
        if needs_planner(&expr)? {
            return Ok(None);
        }
    }
    Ok(match input {
        LogicalPlan::EmptyRelation(empty) if !empty.produce_one_row => Some(false),
        LogicalPlan::TableScan(scan) if scan.fetch.is_none() => {
            source_as_provider(&scan.source).is_ok_and(|source| is_same(&source, table)).then_some(true)
        }
        LogicalPlan::Projection(_) | LogicalPlan::Filter(_) | LogicalPlan::SubqueryAlias(_) => {
            has_rows(input.inputs()[0], table)?
        }
        _ => None,
    })
}

/// The subexpressions that the optimizer has moved into projections of their own, by their names.
fn common_expressions(input: &LogicalPlan) -> Result<HashMap<String, Expr>> {
    let mut common = HashMap::new();
    input.apply(|node| {
        for expr in node.expressions() {
            if let Expr::Alias(alias) = expr
                && alias.name.starts_with("__common_expr")
                && alias.expr.try_as_col().is_none()
            {
                common.insert(alias.name, unnormalize_col(*alias.expr));
            }
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(common)
}

fn is_same(a: &Arc<dyn TableProvider>, b: &Arc<dyn TableProvider>) -> bool {
    Arc::ptr_eq(a, b) || a.downcast_ref::<BwdTable>().zip(b.downcast_ref()).is_some_and(|(a, b)| a.is(b))
}

/// Stands in for a statement's table, and calls it only when the plan is executed.
#[derive(Clone, Debug)]
struct Deferred {
    table: Arc<dyn TableProvider>,
    has_rows: bool,
    common: HashMap<String, Expr>,
    replacements: Arc<Replacements>,
}

impl Deferred {
    /// An expression in terms of the table's own columns again.
    fn inline(&self, expr: Expr) -> Result<Expr> {
        let inlined =
            expr.transform_up(|node| match node.try_as_col().and_then(|column| self.common.get(&column.name)) {
                Some(definition) => self.inline(definition.clone()).map(Transformed::yes),
                None => Ok(Transformed::no(node)),
            });
        Ok(inlined?.data)
    }

    fn plan(
        &self,
        session: &dyn Session,
        assignments: Option<Vec<(String, Expr)>>,
        filters: Vec<Expr>,
    ) -> Result<Plan> {
        let filters = filters.into_iter().map(|filter| self.inline(filter)).collect::<Result<Vec<_>>>()?;
        let inline = |(column, value)| Ok((column, self.inline(value)?));
        let assignments = assignments.map(|all| all.into_iter().map(inline).collect::<Result<Vec<_>>>()).transpose()?;
        let (this, name) = (self.clone(), if assignments.is_some() { "UPDATE" } else { "DELETE" });
        Command::new(name, count_schema(), move |state| this.clone().run(state, assignments.clone(), filters.clone()))
            .plan(session, None)
    }

    async fn run(
        self,
        state: Arc<SessionState>,
        assignments: Option<Vec<(String, Expr)>>,
        filters: Vec<Expr>,
    ) -> Result<RecordBatch> {
        if !self.has_rows {
            return count_batch(0);
        }
        let _turn = if self.table.is::<MemTable>() { Some(self.replacements.turn.lock().await) } else { None };
        let table = self.replacements.of(&self.table).map_or(self.table, |table| table.provider());
        let plan = match assignments {
            Some(assignments) => table.update(&*state, assignments, filters).await?,
            None => table.delete_from(&*state, filters).await?,
        };
        collect(plan, state.task_ctx())
            .await?
            .pop()
            .ok_or_else(|| internal_datafusion_err!("the table reported no count"))
    }
}

#[async_trait]
impl TableProvider for Deferred {
    fn schema(&self) -> SchemaRef {
        self.table.schema()
    }

    fn table_type(&self) -> TableType {
        self.table.table_type()
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Plan> {
        self.table.scan(session, projection, filters, limit).await
    }

    async fn delete_from(&self, session: &dyn Session, filters: Vec<Expr>) -> Result<Plan> {
        self.plan(session, None, filters)
    }

    async fn update(
        &self,
        session: &dyn Session,
        assignments: Vec<(String, Expr)>,
        filters: Vec<Expr>,
    ) -> Result<Plan> {
        self.plan(session, Some(assignments), filters)
    }
}
