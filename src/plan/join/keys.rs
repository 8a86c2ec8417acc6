//! The operator that notes the keys on a hash join's build side.

use std::fmt::Formatter;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::tree_node::{TreeNodeIterator, TreeNodeRecursion};
use datafusion::common::{NullEquality, Result};
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, PlanProperties};
use futures::{TryStreamExt, stream};
use parking_lot::Mutex;
use rayon::prelude::*;

use super::dimension::{affordable_strings, is_text};
use crate::column::Encoding;
use crate::plan::dynamic::DynamicFilter;
use crate::plan::explain::{Facts, sql};
use crate::plan::operator::{Plan, debug_by_name};
use crate::plan::translate::{Expression, Scope};
use crate::program::{KeyCollector, Predicate};
use crate::table::{MAX_KEYS, on_pool};

/// DataFusion hands short lists of keys down by itself, and a smaller scan gains too little.
const MIN_SCANNED_ROWS: usize = 1 << 12;

/// One key of the join, and the column of one table that it is matched with.
#[derive(Clone)]
struct Target {
    key: Expression,
    column: usize,
    domain: Encoding,
    /// How many of its rows the operator is thought to read.
    rows: usize,
    /// With more, noting them costs more than it can spare.
    max_keys: usize,
    filter: Arc<DynamicFilter>,
}

/// What one partition has seen: the ranks for each target, until they are too many to be of use.
struct Seen {
    ranks: Vec<Option<Vec<Vec<u64>>>>,
    rows: usize,
    memory: MemoryReservation,
}

/// Passes its input on unchanged. At the end, our operators on the join's other side learn the
/// exact set of keys, where DataFusion's own filter has only their bounds.
pub(in crate::plan) struct BwdKeysExec {
    input: Plan,
    targets: Arc<[Target]>,
    finished: Arc<Mutex<Vec<Option<Seen>>>>,
}

debug_by_name!(BwdKeysExec);

impl BwdKeysExec {
    /// The build side of `join`, made to tell the operators that hold these copies of its dynamic filter.
    pub fn on_build_side(join: &HashJoinExec, held: &[&Arc<DynamicFilter>]) -> Result<Plan> {
        let targets = held.iter().flat_map(|&filter| {
            let (snapshot, rows) = (&filter.rows.execution.snapshot, filter.rows.estimate());
            join.on.iter().zip(filter.expr.children()).filter_map(move |((key, _), matched)| {
                let (column, domain) = Scope::of(snapshot).key_column(&filter.on_table(matched)?).ok()?;
                let max_keys =
                    if is_text(snapshot.format.schema.field(column)) { affordable_strings(&filter.rows) } else { rows };
                let target =
                    Target { key: Arc::clone(key), column, domain, rows, max_keys, filter: Arc::clone(filter) };
                (rows >= MIN_SCANNED_ROWS).then_some(target)
            })
        });
        let targets: Arc<[_]> = targets.collect();
        if targets.is_empty() || join.null_aware || join.null_equality != NullEquality::NullEqualsNothing {
            return Ok(Arc::clone(&join.left));
        }
        Self::below_exchanges(&join.left, targets)
    }

    /// There, all keys have been seen before any partition of the join has its rows.
    fn below_exchanges(plan: &Plan, targets: Arc<[Target]>) -> Result<Plan> {
        if plan.is::<RepartitionExec>() || (plan.is::<CoalescePartitionsExec>() && plan.fetch().is_none()) {
            let input = Self::below_exchanges(plan.children()[0], targets)?;
            return replace_children_if_necessary(Arc::clone(plan), vec![input]);
        }
        let finished = (0..plan.output_partitioning().partition_count()).map(|_| None).collect();
        Ok(Arc::new(Self { input: Arc::clone(plan), targets, finished: Arc::new(Mutex::new(finished)) }))
    }
}

impl Seen {
    fn add(&mut self, batch: &RecordBatch, targets: &[Target], partitions: usize) -> Result<()> {
        self.rows += batch.num_rows();
        for (ranks, target) in self.ranks.iter_mut().zip(targets) {
            let worthwhile = self.rows < target.max_keys.min(MAX_KEYS / partitions);
            match ranks {
                Some(ranks) if worthwhile && self.memory.try_grow(8 * batch.num_rows()).is_ok() => {
                    let keys = target.key.evaluate(batch)?.into_array(batch.num_rows())?;
                    let codec = target.filter.rows.execution.snapshot.codec(target.column)?;
                    ranks.push(codec.codes_of(&target.domain, &keys)?)
                }
                _ => *ranks = None,
            }
        }
        Ok(())
    }
}

fn publish(targets: &[Target], mut seen: Vec<Seen>) {
    let rows: usize = seen.iter().map(|seen| seen.rows).sum();
    for (index, target) in targets.iter().enumerate().filter(|(_, target)| rows < target.rows) {
        if let Some(ranks) = seen.iter_mut().map(|seen| seen.ranks[index].take()).collect::<Option<Vec<_>>>() {
            let parts: Vec<_> = ranks.iter().flatten().collect();
            let hull = |ranks: &&Vec<u64>| {
                ranks.iter().fold([u64::MAX, 0], |ends, &rank| [ends[0].min(rank), ends[1].max(rank)])
            };
            let [first, last] =
                parts.par_iter().map(hull).reduce(|| [u64::MAX, 0], |a, b| [a[0].min(b[0]), a[1].max(b[1])]);
            let collector = KeyCollector::new([first.min(last), last], target.domain.max_code, rows, target.rows);
            parts.par_iter().for_each(|ranks| collector.add(ranks));
            let set = Arc::new(collector.finish(Vec::new()));
            target.filter.keys.lock().push(Predicate::keys(target.column, set));
        }
    }
}

impl DisplayAs for BwdKeysExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut Formatter) -> std::fmt::Result {
        let mut facts = Facts::default();
        facts.list("keys", self.targets.iter().map(|target| sql(&target.key)));
        facts.write(self.name(), format, f)
    }
}

impl ExecutionPlan for BwdKeysExec {
    fn name(&self) -> &str {
        "BwdKeysExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.input.properties()
    }

    fn children(&self) -> Vec<&Plan> {
        vec![&self.input]
    }

    fn maintains_input_order(&self) -> Vec<bool> {
        vec![true]
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Plan>) -> Result<Plan> {
        Self::below_exchanges(&children[0], Arc::clone(&self.targets))
    }

    fn apply_expressions(
        &self,
        visit: &mut dyn FnMut(&Expression) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.targets.iter().map(|target| &target.key).apply_until_stop(visit)
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let memory = MemoryConsumer::new(self.name()).register(context.memory_pool());
        let seen = Seen { ranks: vec![Some(Vec::new()); self.targets.len()], rows: 0, memory };
        let (targets, finished) = (Arc::clone(&self.targets), Arc::clone(&self.finished));
        let partitions = self.input.output_partitioning().partition_count();
        let batches =
            stream::try_unfold((self.input.execute(partition, context)?, seen), move |(mut input, mut seen)| {
                let (targets, finished) = (Arc::clone(&targets), Arc::clone(&finished));
                async move {
                    if let Some(batch) = input.try_next().await? {
                        return seen.add(&batch, &targets, partitions).map(|()| Some((batch, (input, seen))));
                    }
                    let all = {
                        let mut finished = finished.lock();
                        finished[partition] = Some(seen);
                        finished
                            .iter()
                            .all(Option::is_some)
                            .then(|| finished.iter_mut().filter_map(Option::take).collect())
                    };
                    if let Some(all) = all {
                        on_pool(move || {
                            publish(&targets, all);
                            Ok(())
                        })
                        .await?;
                    }
                    Ok(None)
                }
            });
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches)))
    }
}
