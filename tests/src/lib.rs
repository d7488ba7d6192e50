//! The harness for tests of Muster's real binaries. `docs/development.md` introduces it.
//!
//! Everything here is synchronous, panics with a full account when something fails, and cleans up when dropped.
//!
//! ```no_run
//! use muster_tests::{Agent, Coordinator, wait_for};
//!
//! let coordinator = Coordinator::start();
//! coordinator.apply("name = 'test'\n[pools.edge]\n[[files]]\npath = '/etc/motd'\ncontent = 'hello'");
//! let agent = Agent::join(&coordinator, "edge", "edge-1");
//!
//! agent.write("/etc/motd", "changed by hand");
//! wait_for("the file to be put back", || agent.read("/etc/motd").as_deref() == Some("hello"));
//! ```
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod agent;
mod build;
mod candidate;
pub mod cloud;
mod cluster;
mod command;
mod coordinator;
mod disk;
mod etcd;
mod http;
pub mod lab;
pub mod network;
mod ports;
mod process;
mod relay;
mod scripted_agent;
mod simulated_fleet;
mod stand_in;
mod wait;

pub use agent::Agent;
pub use build::{Build, built, copy_executable, repository, restamp};
pub use candidate::Candidate;
pub use cluster::Cluster;
pub use command::{Ran, run, run_with_input};
pub use coordinator::{Coordinator, Node};
pub use disk::Disk;
pub use etcd::Etcd;
pub use http::{Http, Reply};
pub use process::Process;
pub use relay::Relay;
pub use scripted_agent::{ScriptedAgent, Stream};
pub use simulated_fleet::{Depth, SimulatedFleet};
pub use stand_in::{Script, StandIn};
pub use wait::{PATIENCE, holds_for, wait_for, wait_for_some, wait_within};
