//! The agent: it receives a desired state, compares the machine with it, applies the difference and reports.

pub mod blobs;
pub mod cli;
pub mod control;
mod daemon;
pub mod facts;
mod floating;
mod health;
mod host;
mod install;
pub mod launcher;
pub mod layout;
pub mod link;
mod lock;
pub mod membership;
mod pause;
pub mod reconcile;
pub mod record;
mod resources;
mod service;
mod status;
mod steward;
mod supply;
mod survey;
mod uninstall;
mod upgrade;
mod vrrp;
