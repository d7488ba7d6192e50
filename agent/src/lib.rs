//! The agent: it receives a desired state, compares the machine with it, applies the difference and reports.

pub mod blobs;
pub mod layout;
pub mod reconcile;
