//! The coordinator and its command line.
//!
//! `fleet` reads what the operator wants, `world` holds what is known, `plan` decides, and `engine` carries the
//! decisions out; none of the last three does I/O. `daemon` ties them to `store`, `links`, `providers` and `api`.

mod api;
mod backup;
pub mod bootstrap;
pub mod cli;
mod cluster;
mod daemon;
mod doctor;
mod engine;
mod fleet;
mod links;
mod metrics;
mod outbound;
pub mod pki;
mod plan;
#[cfg(any(test, fuzzing))]
pub mod properties;
pub mod providers;
pub mod store;
mod webhook;
mod world;

mod web;
