//! Generated VIPs: who their peers are, and what each is told.

pub mod haproxy;
pub mod keepalived;
