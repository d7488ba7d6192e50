//! Waiting for conditions.

use std::thread::sleep;
use std::time::{Duration, Instant};

/// How long anything may take. It is generous because a loaded machine must not fail a test.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// Waits until `condition` holds. `what` completes "gave up waiting for ...".
#[track_caller]
pub fn wait_for(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for_some(what, || condition().then_some(()));
}

/// Waits until `look` finds something, and returns it.
#[track_caller]
pub fn wait_for_some<T>(what: &str, look: impl FnMut() -> Option<T>) -> T {
    wait_within(PATIENCE, what, look)
}

/// [`wait_for_some`] for what takes longer than [`PATIENCE`].
#[track_caller]
pub fn wait_within<T>(limit: Duration, what: &str, look: impl FnMut() -> Option<T>) -> T {
    match poll(limit, look) {
        Some(found) => found,
        None => panic!("gave up waiting for {what} after {limit:?}"),
    }
}

/// Checks that something does not happen. Where a later event can prove the same, wait for that instead.
#[track_caller]
pub fn holds_for(period: Duration, what: &str, mut condition: impl FnMut() -> bool) {
    assert!(poll(period, || (!condition()).then_some(())).is_none(), "it did not hold that {what}");
}

/// Looks often at first, and less often the longer it takes, to leave the processor to what is awaited.
pub(crate) fn poll<T>(limit: Duration, mut look: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        let is_last = start.elapsed() >= limit;
        match look() {
            None if !is_last => {
                sleep((start.elapsed() / 8).clamp(Duration::from_millis(2), Duration::from_millis(200)))
            }
            found => return found,
        }
    }
}
