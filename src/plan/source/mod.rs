//! Where a decomposed table's rows come from, and how their changes are followed.

mod checked;
mod files;
pub(super) mod listing;
mod memory;
mod parquet;
mod progress;
mod reader;

pub(super) use files::Files;
pub(super) use listing::Listing;
pub(super) use memory::{LateRows, load_stream};
pub(super) use parquet::Footer;
pub(super) use progress::Tracker;
pub use progress::{LoadObserver, LoadProgress};
pub(super) use reader::FileReader;
