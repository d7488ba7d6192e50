//! The agent: it receives a desired state, compares the machine with it, applies the difference and reports.

pub mod blobs;
pub mod facts;
mod health;
mod host;
pub mod layout;
pub mod reconcile;
mod resources;
mod vrrp;
