//! Real Debian hosts with systemd, sshd and keepalived. These tests need root, and take turns at six hosts.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod balancer;
mod cloud;
mod drain;
mod files;
mod harness;
mod host_resources;
mod hostname;
mod install;
mod keepalived;
mod operations;
mod packages;
mod self_rescue;
mod site;
mod ssh;
mod static_pools;
mod story;
mod units;
mod upgrade;
mod vips;
