//! The integration tests, in one binary, since each would otherwise link DataFusion anew.
//!
//! `BWD_TEST_DEVICES` is the `bwd.devices` of the device tests (default `all`). They fail without a device.

mod calendars;
mod changes;
mod datafusion_suite;
mod devices;
mod doubles;
mod files;
mod free_text;
mod generator;
mod grouping_sets;
mod joins;
mod library;
mod limits;
mod service;
mod sql_files;
mod statistics;
mod strings;
mod subqueries;
mod support;
