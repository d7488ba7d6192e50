//! What Muster's agent and coordinator must agree on: names, the desired state, reports, the wire and trust.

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
