//! Where a decomposed table's rows come from, and how their changes are followed.

mod exact;
mod files;
pub(super) mod listing;
mod memory;
mod progress;
mod reader;

pub(super) use files::Files;
pub(super) use listing::Listing;
pub(super) use memory::{LateRows, load_stream};
pub(super) use progress::Tracker;
pub use progress::{LoadObserver, LoadProgress};
pub(super) use reader::{FileReader, FileRows, FileStatistics};
