//! Where machines come from.

pub mod cloud;
pub mod ssh;
