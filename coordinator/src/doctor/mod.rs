//! The checks of `muster doctor`. None of them changes anything.

pub mod directory;
pub mod fleet;
pub mod network;
