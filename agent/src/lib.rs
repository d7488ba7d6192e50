//! The agent: it receives a desired state, compares the machine with it, applies the difference and reports.

pub mod blobs;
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
mod pause;
#[cfg(any(test, fuzzing))]
pub mod properties;
pub mod reconcile;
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
