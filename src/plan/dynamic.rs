//! Filters that joins and sorts above a scan fill in while the query runs.
//!
//! They only spare work, so whatever cannot be translated is ignored.

use datafusion::physical_expr::expressions::DynamicFilterPhysicalExpr;
use datafusion::physical_expr::split_conjunction;
use datafusion::physical_expr::utils::collect_columns;
use futures::FutureExt;

use super::rule::table_column;
use super::translate::{Expression, Scope, substitute, translate_filter};
use crate::program::Predicate;
use crate::table::Snapshot;

/// Over the columns of a scan's output.
#[derive(Clone, Default)]
pub(super) struct DynamicFilters(pub Vec<Expression>);

impl DynamicFilters {
    /// These and the dynamic ones among `offered`.
    pub fn with<'a>(&self, offered: impl Iterator<Item = &'a Expression>) -> Self {
        Self(
            self.0
                .iter()
                .cloned()
                .chain(offered.filter(|filter| filter.is::<DynamicFilterPhysicalExpr>()).cloned())
                .collect(),
        )
    }

    fn filters(&self) -> impl Iterator<Item = &DynamicFilterPhysicalExpr> {
        self.0.iter().filter_map(|filter| filter.downcast_ref())
    }

    /// Whether none of them will change any more.
    pub fn are_complete(&self) -> bool {
        self.filters().all(|filter| filter.wait_complete().now_or_never().is_some())
    }

    /// What they say at the moment. `projection` has the table's column for each of the output's.
    pub fn predicate(&self, snapshot: &Snapshot, projection: &[usize]) -> Predicate {
        let schema = &snapshot.format.schema;
        let current: Vec<_> = self.filters().filter_map(|filter| filter.current().ok()).collect();
        let parts = current.iter().flat_map(split_conjunction).filter_map(|part| {
            let part = substitute(part, |column| table_column(schema, projection[column])).ok()?;
            // Sorts and joins treat signed zeros differently from the comparisons that they hand down.
            let has_floats =
                collect_columns(&part).iter().any(|column| schema.field(column.index()).data_type().is_floating());
            translate_filter(Scope { snapshot }, &part).ok().filter(|_| !has_floats)
        });
        Predicate::all(parts)
    }
}
