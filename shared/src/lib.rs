//! What Muster's agent and coordinator must agree on: names, the desired state, reports, the wire and trust.
//!
//! # What is stable
//!
//! The public items are, and above all what outlives a process:
//!
//! - the frames of [`wire`], and so the order and types of the fields of all that they carry;
//! - the names under which [`desired`], [`report`], [`exports`] and [`checkup`] are stored or printed as JSON;
//! - the ALPN and the certificate profile of [`transport`], the text of a join [`token`], and the [`stamp`].

pub mod agent_arguments;
pub mod blob;
pub mod checkup;
pub mod clock;
pub mod desired;
pub mod diff;
pub mod durable;
pub mod exports;
pub mod identity;
pub mod logging;
pub mod names;
#[cfg(any(test, fuzzing))]
pub mod properties;
pub mod report;
pub mod stamp;
pub mod task;
pub mod text;
pub mod token;
pub mod transport;
pub mod wire;
