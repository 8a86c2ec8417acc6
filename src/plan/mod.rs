//! DataFusion's side: the table provider, the operators and the rules that put them into plans.

mod aggregate;
mod balance;
mod bounds;
mod bulk;
mod changes;
mod command;
mod confirm;
mod describe;
mod dynamic;
mod explain;
mod fetch;
mod filter;
mod footers;
mod fragments;
mod grouping_sets;
mod input;
mod join;
mod leftover;
mod operator;
mod pending;
mod provider;
mod remainder;
mod resize;
mod row_groups;
mod rule;
mod scan;
mod settings;
#[cfg(feature = "cluster")]
mod share;
mod source;
mod split;
mod spread;
mod stream;
mod table;
mod top_k;
mod translate;

pub(crate) use balance::BalanceFilters;
pub(crate) use bounds::{bounds, bounds_schema};
pub(crate) use command::{Command, count_batch, count_schema};
pub(crate) use confirm::ConfirmDynamicFilters;
pub use describe::missing_gpu_advice;
pub(crate) use describe::{columns_schema, describe_devices, devices_schema};
pub(crate) use operator::{Plan, debug_by_name};
pub(crate) use provider::needs_planner;
pub(crate) use rule::FuseOperators;
pub use settings::Settings;
pub use source::{LoadObserver, LoadProgress};
pub use split::{Bits, Split};
pub(crate) use spread::SpreadScans;
pub use table::BwdTable;
#[cfg(feature = "cluster")]
pub(crate) use {
    explain::Facts,
    operator::{SharedWork, estimated_bytes, leaf_methods, partition_of, partitions_for, properties, statistics},
    provider::push_down,
    share::fuse_on_share,
    source::listing::{Listing, local_path},
};
