//! Where machines come from.

pub mod ssh;
