//! What tokens of the role `plan` may cost the coordinator, so that a pull request can fill neither its disk nor
//! its memory.

use std::path::Path;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use muster_shared::text;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::Failure;

/// For all such tokens together. What no apply takes up is kept for a week.
const DAILY: u64 = 1 << 30;
const DAY: Duration = Duration::from_secs(86_400);
/// They leave this much of the disk free.
const RESERVE: u64 = 512 << 20;
/// Beside its bytes, for its inode and its last block.
pub const OF_A_FILE: u64 = 16 << 10;
/// It lies in the store, and every message is searched for it.
pub const OF_A_SECRET: u64 = 16 << 20;

/// Requests whose whole body is in memory.
const AT_ONCE: usize = 2;

pub struct Allowance {
    /// When the present day began, and what has been spent in it.
    day: Mutex<Option<(Instant, u64)>>,
    turns: Semaphore,
}

impl Default for Allowance {
    fn default() -> Self {
        Self { day: Mutex::default(), turns: Semaphore::new(AT_ONCE) }
    }
}

impl Allowance {
    pub(super) async fn turn(&self) -> Option<SemaphorePermit<'_>> {
        self.turns.acquire().await.ok()
    }

    pub(super) fn spend(&self, bytes: u64, directory: &Path) -> Result<(), Failure> {
        let disk = nix::sys::statvfs::statvfs(directory).map_err(anyhow::Error::from)?;
        let free = u128::from(disk.blocks_available()) * u128::from(disk.fragment_size());
        self.spend_at(bytes, free, Instant::now()).map_err(|why| {
            Failure(StatusCode::TOO_MANY_REQUESTS, format!("{why}; a token of the role admin can upload more"))
        })
    }

    fn spend_at(&self, bytes: u64, free: u128, now: Instant) -> Result<(), String> {
        let mut day = self.day.lock().unwrap_or_else(PoisonError::into_inner);
        let (began, spent) = day.filter(|(began, _)| now < *began + DAY).unwrap_or((now, 0));
        if spent + bytes > DAILY {
            return Err(format!("tokens of the role plan may upload {} a day", text::bytes(DAILY)));
        } else if free < u128::from(RESERVE + bytes) {
            return Err(format!(
                "tokens of the role plan leave {} of the coordinator's disk free",
                text::bytes(RESERVE)
            ));
        }
        *day = Some((began, spent + bytes));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_used_up_within_a_day_and_never_takes_the_last_of_the_disk() {
        let (allowance, start) = (Allowance::default(), Instant::now());
        assert!(allowance.spend_at(1, RESERVE.into(), start).unwrap_err().contains("disk"));
        assert_eq!(allowance.spend_at(DAILY, u128::MAX, start), Ok(()));
        assert!(allowance.spend_at(1, u128::MAX, start + DAY / 2).unwrap_err().contains("a day"));
        assert_eq!(allowance.spend_at(1, u128::MAX, start + DAY), Ok(()));
    }
}
