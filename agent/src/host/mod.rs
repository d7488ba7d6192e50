//! The means by which resources and checks reach the machine. All but [`events`] block.

pub mod accounts;
pub mod directories;
mod draft;
pub mod events;
pub mod executable;
pub mod files;
mod marker;
pub mod nftables;
pub mod packages;
pub mod place;
pub mod process;
pub mod shape;
pub mod systemd;
pub mod warden;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// What the agent keeps behind a mutex is whole between any two statements, so a panic elsewhere cannot spoil it.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
