//! The `bwd_*` functions, and the one call that adds everything to a session.

mod decompose;
mod decomposed;
mod functions;
mod guard;
mod replacements;

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::execution::{FunctionRegistry, SessionState, SessionStateBuilder};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::prelude::SessionContext;
use replacements::Replacements;

use crate::plan::{BalanceFilters, ConfirmDynamicFilters, FuseOperators, Settings, SpreadScans};

/// Adds the `bwd_*` functions, the `bwd.*` settings and the operators to a session.
///
/// The session keeps its id, tables, functions, rules, planner and settings. DataFusion has no way
/// to carry prepared statements into a session's new state, so call this before any `PREPARE`.
/// A second call does nothing. No device is started until a table is decomposed.
///
/// ```
/// # #[tokio::main]
/// # async fn main() -> datafusion::error::Result<()> {
/// let context = datafusion::prelude::SessionContext::new();
/// datafusion_bwd::enable(&context);
///
/// context.sql("CREATE TABLE t AS SELECT value AS v FROM range(1000)").await?.collect().await?;
/// context.sql("SELECT * FROM bwd_decompose('t', 'v=6')").await?.collect().await?;
/// assert_eq!(context.sql("SELECT v FROM t WHERE v < 10").await?.count().await?, 10);
/// # Ok(())
/// # }
/// ```
pub fn enable(context: &SessionContext) {
    let state = context.state_ref();
    let mut state = state.write();
    let mut rules = state.physical_optimizers().to_vec();
    if rules.iter().any(|rule| rule.name() == FuseOperators.name()) {
        return;
    }
    // Stock first answers what it can from statistics, and pushes limits into DISTINCT.
    let before = rules.iter().rposition(|rule| {
        ["aggregate_statistics", "join_selection", "LimitedDistinctAggregation"].contains(&rule.name())
    });
    let position = before.map_or(0, |index| index + 1);
    rules.insert(position, Arc::new(FuseOperators));
    rules.extend([Arc::new(SpreadScans) as _, Arc::new(ConfirmDynamicFilters) as _]);

    let replacements = Arc::new(Replacements::default());
    let planner = Arc::clone(state.query_planner());
    #[cfg(feature = "cluster")]
    let planner = match crate::cluster::Coordinator::of(state.config()) {
        Some(coordinator) => {
            rules.insert(position, Arc::new(crate::cluster::PushToWorkers));
            Arc::new(crate::cluster::ClusterPlanner { inner: planner, coordinator })
        }
        None => planner,
    };
    let planner = guard::GuardedPlanner { inner: planner, replacements: Arc::clone(&replacements) };
    let mut builder = SessionStateBuilder::new_from_existing(state.clone());
    if let Some(analyzer) = builder.analyzer() {
        analyzer.rules.splice(..0, [Arc::clone(&replacements) as _, Arc::new(BalanceFilters) as _]);
    }
    let mut enabled = builder
        .with_session_id(state.session_id().into())
        .with_physical_optimizer_rules(rules)
        .with_query_planner(Arc::new(planner))
        .build();
    // The builder changes one of the settings.
    *enabled.config_mut() = state.config().clone();
    restore(&state, &mut enabled, SessionState::scalar_functions, SessionState::register_udf);
    restore(&state, &mut enabled, SessionState::higher_order_functions, SessionState::register_higher_order_function);
    restore(&state, &mut enabled, SessionState::aggregate_functions, SessionState::register_udaf);
    restore(&state, &mut enabled, SessionState::window_functions, SessionState::register_udwf);
    if enabled.config_options().extensions.get::<Settings>().is_none() {
        enabled.config_mut().options_mut().extensions.insert(Settings::default());
    }
    functions::register(&mut enabled, replacements);
    *state = enabled;
}

/// Gives each function name back to its owner. The builder registers functions in no order, so that
/// one's alias may displace another that the user had put in its place.
fn restore<F, R>(
    old: &SessionState,
    new: &mut SessionState,
    functions: fn(&SessionState) -> &HashMap<String, Arc<F>>,
    register: fn(&mut SessionState, Arc<F>) -> R,
) {
    // Restoring one name can displace only names that were taken later, so this comes to an end.
    for _ in 0..functions(old).len() {
        let is_displaced = |(name, owner): &(&String, &Arc<F>)| {
            functions(new).get(*name).is_none_or(|found| !Arc::ptr_eq(found, owner))
        };
        let displaced: Vec<_> = functions(old).iter().filter(is_displaced).collect();
        if displaced.is_empty() {
            break;
        }
        displaced.into_iter().for_each(|(_, owner)| drop(register(new, Arc::clone(owner))));
    }
}
