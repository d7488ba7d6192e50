//! The agent: it receives a desired state, compares the machine with it, applies the difference and reports.
//!
//! # What is stable
//!
//! The hidden modules are not: they are open only for the program, the tests, the fuzzer and the fleet simulator. The
//! public ones are, and so are these, because releases that are years apart meet in them:
//!
//! - the commands, their flags, their exit statuses and their JSON;
//! - the [`launcher::contract`], and the [`control`] socket;
//! - the files of the state directory, which [`record`] pins.

mod blobs;
mod capture;
#[doc(hidden)]
pub mod cli;
pub mod control;
mod daemon;
mod doctor;
mod exports;
#[doc(hidden)]
pub mod facts;
#[doc(hidden)]
pub mod floating;
mod health;
mod host;
mod install;
pub mod launcher;
#[doc(hidden)]
pub mod layout;
#[doc(hidden)]
pub mod link;
mod lock;
#[doc(hidden)]
pub mod membership;
mod news;
mod pause;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod properties;
mod reconcile;
pub mod record;
mod resources;
mod service;
#[doc(hidden)]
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
