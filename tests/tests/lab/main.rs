//! Real Debian hosts with systemd, sshd and keepalived. These tests need root, and take turns at six hosts.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod files;
mod harness;
mod hostname;
mod install;
mod keepalived;
mod self_rescue;
mod ssh;
mod static_pools;
mod story;
mod units;
mod upgrade;
