//! A real coordinator and real confined agents on loopback. These tests need no root, and run in parallel.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod adoption;
mod apply;
mod checks;
mod command_line;
mod demo;
mod exporting;
mod exports;
mod files;
mod floating;
mod harness;
mod link;
mod manual;
mod protocol;
mod rollouts;
mod schema;
mod secrets;
mod self_rescue;
mod simulated_fleet;
mod strangers;
mod tasks;
mod upgrade;
mod upgrade_faults;
mod vips;
