//! Leads views, prepared statements and DataFrames from a replaced table to its decomposed form.

use std::sync::{Arc, Weak};

use datafusion::catalog::TableProvider;
use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::Transformed;
use datafusion::datasource::{provider_as_source, source_as_provider};
use datafusion::logical_expr::{LogicalPlan, TableSource};
use datafusion::optimizer::AnalyzerRule;
use parking_lot::Mutex;

use super::decomposed::Decomposed;

/// Plans keep the provider that they were made with, and would answer from its old rows.
#[derive(Debug, Default)]
pub(super) struct Replacements {
    replaced: Mutex<Vec<(Weak<dyn TableProvider>, Decomposed)>>,
    /// Held while a table is replaced, and while stock changes the rows of one in place.
    pub turn: tokio::sync::Mutex<()>,
}

impl Replacements {
    pub fn add(&self, source: &Arc<dyn TableProvider>, table: Decomposed) {
        self.replaced.lock().push((Arc::downgrade(source), table));
    }

    pub fn of(&self, source: &Arc<dyn TableProvider>) -> Option<Decomposed> {
        let replaced = self.replaced.lock();
        replaced
            .iter()
            .find(|(old, _)| std::ptr::addr_eq(old.as_ptr(), Arc::as_ptr(source)))
            .map(|(_, table)| table.clone())
    }

    /// Lets go of the tables whose old providers nothing refers to. Returns whether any are left.
    pub fn forget_unused(&self) -> bool {
        let mut replaced = self.replaced.lock();
        replaced.retain(|(old, _)| old.strong_count() > 0);
        !replaced.is_empty()
    }

    fn rebind(&self, source: &mut Arc<dyn TableSource>) -> bool {
        let table = source_as_provider(source).ok().and_then(|provider| self.of(&provider));
        table.map(|table| *source = provider_as_source(table.provider())).is_some()
    }
}

impl AnalyzerRule for Replacements {
    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        if !self.forget_unused() {
            return Ok(plan);
        }
        let rebind = |mut node| {
            let rebound = match &mut node {
                LogicalPlan::TableScan(scan) => self.rebind(&mut scan.source),
                LogicalPlan::Dml(statement) => self.rebind(&mut statement.target),
                _ => false,
            };
            Ok(Transformed::new_transformed(node, rebound))
        };
        Ok(plan.transform_up_with_subqueries(rebind)?.data)
    }

    fn name(&self) -> &str {
        "bwd_rebind_replaced_tables"
    }
}
