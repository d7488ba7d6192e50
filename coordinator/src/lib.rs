//! The coordinator and its command line.
//!
//! `fleet` reads what the operator wants, `world` holds what is known, `plan` decides, and `engine` carries the
//! decisions out; none of the last three does I/O. `daemon` ties them to `store`, `links`, `providers` and `api`.
//!
//! # What is stable
//!
//! The hidden modules are not: they are open only for the program, the tests and the fuzzer. These are, because scripts
//! and later releases meet in them:
//!
//! - the commands, their flags and variables, their exit statuses and their JSON;
//! - the keys of the fleet file, and the names that templates see;
//! - the routes and fields of the HTTP API, the metrics, and the notices of webhooks;
//! - the records of the store, a backup and a saved plan.

mod api;
mod backup;
#[doc(hidden)]
pub mod bootstrap;
#[doc(hidden)]
pub mod cli;
mod cluster;
mod daemon;
mod doctor;
mod engine;
mod fleet;
mod links;
mod metrics;
mod outbound;
#[doc(hidden)]
pub mod pki;
mod plan;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod properties;
#[doc(hidden)]
pub mod providers;
#[doc(hidden)]
pub mod store;
mod web;
mod webhook;
mod world;
