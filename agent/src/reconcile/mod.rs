//! Keeps the machine as a [`Target`] says, and tells how it stands in an [`Outcome`].

mod target;

pub use target::{Mode, Outcome, Target};
