//! The agent: it receives a desired state, compares the machine with it, applies the difference and reports.
//!
//! # What is stable
//!
//! The Rust interface is not: the crate is not published, and its public modules are there for the tests, the fuzzer
//! and the fleet simulator. These are, because releases that are years apart meet in them:
//!
//! - the commands, their flags, their exit statuses and their JSON;
//! - the [`launcher::contract`], and the [`control`] socket;
//! - the files of the state directory, which [`record`] pins.

mod blobs;
mod capture;
pub mod cli;
pub mod control;
mod daemon;
mod doctor;
mod exports;
pub mod facts;
pub mod floating;
mod health;
mod host;
mod install;
pub mod launcher;
pub mod layout;
pub mod link;
mod lock;
pub mod membership;
mod news;
mod pause;
#[cfg(any(test, fuzzing))]
pub mod properties;
mod reconcile;
pub mod record;
mod resources;
mod service;
pub mod simulation;
mod status;
mod steward;
mod supply;
mod survey;
mod tasks;
mod uninstall;
mod upgrade;
mod vrrp;
mod wiring;
