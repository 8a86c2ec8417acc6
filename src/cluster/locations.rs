//! Where a worker may read.

use std::path::PathBuf;

use datafusion::common::{Result, config_datafusion_err, exec_err};
use datafusion::datasource::listing::ListingTableUrl;
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::object_store::path::Path;

use crate::plan::local_path;

#[derive(Default)]
pub(super) struct Locations {
    /// Without links.
    local: Vec<PathBuf>,
    remote: Vec<ListingTableUrl>,
}

impl Locations {
    pub fn is_empty(&self) -> bool {
        self.local.is_empty() && self.remote.is_empty()
    }

    pub fn add(&mut self, location: &str) -> Result<()> {
        let url = location.contains("://").then(|| ListingTableUrl::parse(location)).transpose()?;
        let path = match url {
            Some(url) if url.scheme() == "file" => local_path(url.prefix()),
            Some(url) => {
                self.remote.push(url);
                return Ok(());
            }
            None => location.into(),
        };
        self.local
            .push(path.canonicalize().map_err(|error| config_datafusion_err!("cannot allow {location}: {error}"))?);
        Ok(())
    }

    pub fn check(&self, store: &ObjectStoreUrl, path: &Path) -> Result<()> {
        let is_allowed = if store.as_str().starts_with("file:") {
            // A folder may not exist before the first INSERT.
            let real = local_path(path).ancestors().find_map(|path| path.canonicalize().ok());
            real.is_some_and(|real| self.local.iter().any(|allowed| real.starts_with(allowed)))
        } else {
            self.remote.iter().any(|allowed| allowed.object_store() == *store && path.prefix_matches(allowed.prefix()))
        };
        if is_allowed { Ok(()) } else { exec_err!("{store}{path} is outside the worker's allowed locations") }
    }
}
