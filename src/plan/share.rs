//! What a cluster's worker does with its share of a table.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::catalog::Session;
use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::object_store::ObjectMeta;
use datafusion::object_store::path::Path;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_optimizer::ensure_requirements::EnsureRequirements;

use super::rule::{FuseOperators, fuse_partial_aggregate};
use super::{BwdTable, Plan};

impl BwdTable {
    /// Makes the table hold just these of its location's files, as they are now.
    pub(crate) async fn follow_share(&self, paths: Vec<Path>, session: &dyn Session) -> Result<()> {
        if let Some(files) = &self.0.files {
            *files.listing.share.lock() = Some(HashSet::from_iter(paths));
        }
        self.refresh(Some(session)).await
    }

    /// By path.
    pub(crate) fn loaded_files(&self) -> Arc<Vec<ObjectMeta>> {
        self.0.files.as_ref().map_or_default(|files| Arc::clone(&files.loaded.lock()))
    }
}

/// Makes a partial aggregate or a top-k sort over one of our scans ready to run.
pub(crate) fn fuse_on_share(plan: Plan, config: &ConfigOptions) -> Result<Plan> {
    match fuse_partial_aggregate(&plan, &plan) {
        Some(fused) => Ok(fused),
        None => EnsureRequirements::new().optimize(FuseOperators.optimize(plan, config)?, config),
    }
}
