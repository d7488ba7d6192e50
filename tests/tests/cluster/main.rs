//! The stores, and several coordinators on real etcd.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod conformance;
mod etcd_store;
mod meddler;
