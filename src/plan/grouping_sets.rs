//! `ROLLUP`, `CUBE` and `GROUPING SETS`, from one pass that groups by all their keys.

use std::fmt::Formatter;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode, PhysicalGroupBy, evaluate_group_by};
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties, execute_stream};
use futures::{StreamExt, TryStreamExt, stream};

use super::explain::Facts;
use super::input::Input;
use super::operator::{Plan, debug_by_name, partitions_for, properties, statistics};
use super::rule::fuse_partial_aggregate;
use super::translate::{Expression, Translated, refuse};

/// One thread hands out the groups, so beyond a few they must be far fewer than the rows, which stock has all threads for.
const FEW_GROUPS: usize = 1 << 12;
const ROWS_PER_GROUP: usize = 16;

/// Repeats each group's state for each set, with NULL for the keys that the set lacks. Stock's final aggregate merges them.
///
/// ```text
/// BwdAggregateExec or BwdJoinExec, by all keys -> this -> AggregateExec
/// ```
#[derive(Clone)]
pub(super) struct BwdGroupingSetsExec {
    input: Plan,
    /// Over the input's columns.
    sets: Arc<PhysicalGroupBy>,
    /// The partial aggregate that this stands for, on no rows. It yields the grand totals, which exist even then.
    on_no_rows: Plan,
    properties: Arc<PlanProperties>,
}

debug_by_name!(BwdGroupingSetsExec);

/// The same aggregates as `of`, in another way.
fn regrouped(of: &AggregateExec, mode: AggregateMode, keys: PhysicalGroupBy, input: Plan) -> Result<Plan> {
    let (calls, filters) = (of.aggr_expr().to_vec(), of.filter_expr().to_vec());
    Ok(Arc::new(AggregateExec::try_new(mode, keys, calls, filters, input, of.input_schema())?))
}

impl BwdGroupingSetsExec {
    /// `plan`, with this in place of `partial`, which is `first` and aggregates `input`.
    pub fn plan(plan: &Plan, (partial, first): (&Plan, &AggregateExec), input: &Input) -> Translated<Plan> {
        let (stock, mode) = (first.group_expr(), AggregateMode::Partial);
        let by_all = regrouped(first, mode, PhysicalGroupBy::new_single(stock.expr().to_vec()), first.input().clone())?;
        let Some(fused) = fuse_partial_aggregate(&by_all, &by_all) else { return refuse("it has grouping sets") };
        let groups = statistics(&fused).and_then(|known| known.num_rows.get_value().copied()).unwrap_or(usize::MAX);
        // The groups of joined columns are not known yet.
        if input.dimensions.is_empty() && groups > FEW_GROUPS.max(input.scan.filter.expected_rows() / ROWS_PER_GROUP) {
            return refuse("its grouping sets have too many groups for their rows");
        }
        let keys =
            stock.expr().iter().enumerate().map(|(at, (_, name))| (Arc::new(Column::new(name, at)) as _, name.clone()));
        let this: Plan = Arc::new(Self {
            input: fused,
            sets: Arc::new(PhysicalGroupBy::new(
                keys.collect(),
                stock.null_expr().to_vec(),
                stock.groups().to_vec(),
                true,
            )),
            on_no_rows: regrouped(first, mode, stock.clone(), Arc::new(EmptyExec::new(first.input().schema())))?,
            properties: properties(first.schema(), 1),
        });
        let is_small = partitions_for(groups.saturating_mul(stock.groups().len()), usize::MAX) == 1;
        let replace = |node: Plan| {
            let replacement = match node.downcast_ref::<AggregateExec>() {
                _ if Arc::ptr_eq(&node, partial) => Arc::clone(&this),
                Some(last) if is_small => {
                    regrouped(last, AggregateMode::Final, last.group_expr().clone(), this.clone())?
                }
                _ => return Ok(Transformed::no(node)),
            };
            Ok(Transformed::new(replacement, true, TreeNodeRecursion::Jump))
        };
        Ok(Arc::clone(plan).transform_down(replace)?.data)
    }

    /// One batch for each set.
    fn repeat(&self, groups: &RecordBatch) -> Result<Vec<Result<RecordBatch>>> {
        let states = &groups.columns()[self.sets.expr().len()..];
        let batch = |keys: Vec<_>| Ok(RecordBatch::try_new(self.schema(), [&keys[..], states].concat())?);
        Ok(evaluate_group_by(&self.sets, groups)?.into_iter().map(batch).collect())
    }
}

impl DisplayAs for BwdGroupingSetsExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut Formatter) -> std::fmt::Result {
        let mut facts = Facts::default();
        facts.add("sets", self.sets.groups().len());
        facts.write(self.name(), format, f)
    }
}

impl ExecutionPlan for BwdGroupingSetsExec {
    fn name(&self) -> &str {
        "BwdGroupingSetsExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        vec![&self.input]
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false]
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Plan>) -> Result<Plan> {
        Ok(Arc::new(Self { input: children.swap_remove(0), ..Self::clone(&self) }))
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Expression) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn execute(&self, _: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let (groups, this) = (execute_stream(Arc::clone(&self.input), Arc::clone(&context))?, self.clone());
        let batches = groups.map(move |groups| this.repeat(&groups?).map(stream::iter)).try_flatten();
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches.chain(self.on_no_rows.execute(0, context)?))))
    }
}
