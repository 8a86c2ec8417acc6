//! Recognises the part of a plan that one fused pass can stand for.

use std::sync::Arc;

use datafusion::arrow::datatypes::{FieldRef, Schema};
use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::repartition::RepartitionExec;

use super::join::Dimension;
use super::operator::Plan;
use super::scan::BwdScanExec;
use super::translate::{Expression, substitute};

const MAX_INLINED_NODES: usize = 1 << 12;

pub(super) fn table_column(schema: &Schema, column: usize) -> Expression {
    Arc::new(Column::new(schema.field(column).name(), column))
}

/// `plan` with `new` in the place of its only scan.
pub(super) fn replace_scan(plan: &Plan, new: Plan) -> Result<Plan> {
    let replace = |node: Plan| {
        Ok(if node.is::<BwdScanExec>() { Transformed::yes(Arc::clone(&new)) } else { Transformed::no(node) })
    };
    Ok(Arc::clone(plan).transform_up(replace)?.data)
}

/// The columns of `projection`, with `inputs` in the place of its input's.
pub(super) fn inlined(projection: &ProjectionExec, inputs: &[Expression]) -> Option<Vec<Expression>> {
    let columns = projection.expr().iter().map(|column| substitute(&column.expr, |at| Arc::clone(&inputs[at])).ok());
    let columns: Vec<_> = columns.collect::<Option<_>>()?;
    // Chained projections can double an expression each time.
    let mut nodes = 0..MAX_INLINED_NODES;
    let too_large = columns.iter().any(|column| column.exists(|_| Ok(nodes.next().is_none())).unwrap_or(true));
    (!too_large).then_some(columns)
}

/// One of our scans under projections and, where asked for, joins and the filters above them.
///
/// Its expressions are over `fields`: the table's columns, and then each dimension's.
pub(super) struct Input<'a> {
    pub scan: &'a BwdScanExec,
    pub fields: Vec<FieldRef>,
    pub dimensions: Vec<Dimension>,
    /// What joined rows must meet.
    pub filters: Vec<Expression>,
    /// The topmost operator's columns.
    pub columns: Vec<Expression>,
}

impl<'a> Input<'a> {
    pub fn of(plan: &'a Plan) -> Option<Self> {
        Self::find(plan, false)
    }

    /// `None` unless there is a join.
    pub fn joined(plan: &'a Plan) -> Option<Self> {
        Self::find(plan, true).filter(|input| !input.dimensions.is_empty())
    }

    pub fn find(plan: &'a Plan, joins: bool) -> Option<Self> {
        if let Some(scan) = plan.downcast_ref::<BwdScanExec>() {
            let schema = &scan.filter.execution.snapshot.format.schema;
            let columns = scan.output.projection.iter().map(|&column| table_column(schema, column)).collect();
            let (fields, dimensions, filters) = (schema.fields().to_vec(), Vec::new(), Vec::new());
            return scan.limit.is_none().then_some(Self { scan, fields, dimensions, filters, columns });
        } else if let Some(repartition) = plan.downcast_ref::<RepartitionExec>() {
            return Self::find(repartition.input(), joins);
        } else if let Some(join) = plan.downcast_ref::<HashJoinExec>().filter(|join| joins && join.fetch().is_none()) {
            return Some(Self::of_join(join)?.project(join.projection.as_deref()));
        } else if let Some(filter) =
            plan.downcast_ref::<FilterExec>().filter(|filter| joins && filter.fetch().is_none())
        {
            let mut input = Self::joined(filter.input())?;
            input.filters.push(input.resolve(filter.predicate()).ok()?);
            return Some(input.project(filter.projection().as_deref()));
        }
        let projection = plan.downcast_ref::<ProjectionExec>()?;
        let input = Self::find(projection.input(), joins)?;
        Some(Self { columns: inlined(projection, &input.columns)?, ..input })
    }

    fn project(self, projection: Option<&[usize]>) -> Self {
        let Some(projection) = projection else { return self };
        Self { columns: projection.iter().map(|&column| Arc::clone(&self.columns[column])).collect(), ..self }
    }

    /// An expression over the topmost operator's columns, in terms of `fields`.
    pub fn resolve(&self, expr: &Expression) -> Result<Expression> {
        substitute(expr, |column| Arc::clone(&self.columns[column]))
    }
}
