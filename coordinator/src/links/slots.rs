//! Places for peers that are not known yet: so many for each source, and so many for all.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::lock;
use super::rate::source;

/// A source's first places come from a reserve as large as the pool, so a few sources cannot shut all others out.
const FEW: usize = 2;
/// Those who may wait for a place, from one source and from all.
const MOST_WAITING: (usize, usize) = (4096, 16_384);

pub struct Slots {
    each: usize,
    sources: Mutex<HashMap<IpAddr, Arc<Semaphore>>>,
    pool: Arc<Semaphore>,
    reserve: Arc<Semaphore>,
    queue: Semaphore,
}

pub type Slot = [OwnedSemaphorePermit; 2];

impl Slots {
    pub fn new(each: usize, all: usize) -> Self {
        let [pool, reserve] = [all, all].map(|size| Arc::new(Semaphore::new(size)));
        Self { each, sources: Mutex::default(), pool, reserve, queue: Semaphore::new(MOST_WAITING.1) }
    }

    fn sources(&self) -> MutexGuard<'_, HashMap<IpAddr, Arc<Semaphore>>> {
        lock(&self.sources)
    }

    fn of(&self, ip: IpAddr) -> Arc<Semaphore> {
        self.sources().entry(source(ip)).or_insert_with(|| Arc::new(Semaphore::new(self.each))).clone()
    }

    pub fn try_take(&self, ip: IpAddr) -> Option<Slot> {
        let own = self.of(ip).try_acquire_owned().ok()?;
        let is_modest = self.each - own.semaphore().available_permits() <= FEW;
        let reserved = is_modest.then(|| self.reserve.clone().try_acquire_owned().ok()).flatten();
        Some([own, reserved.or_else(|| self.pool.clone().try_acquire_owned().ok())?])
    }

    /// In the order of arrival. `None` if too many wait already.
    pub async fn take(&self, ip: IpAddr) -> Option<Slot> {
        if let Some(slot) = self.try_take(ip) {
            return Some(slot);
        }
        let own = Some(self.of(ip)).filter(|own| Arc::strong_count(own) <= self.each + MOST_WAITING.0)?;
        let _waiting = self.queue.try_acquire().ok()?;
        Some([own.acquire_owned().await.ok()?, self.pool.clone().acquire_owned().await.ok()?])
    }

    pub fn forget_idle_sources(&self) {
        self.sources().retain(|_, own| Arc::strong_count(own) > 1);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn ip(host: u8) -> IpAddr {
        [10, 0, 0, host].into()
    }

    #[test]
    fn greedy_sources_get_their_share_and_leave_room_for_a_modest_one() {
        let slots = Slots::new(10, 20);
        let grab = |host| Vec::from_iter(std::iter::from_fn(|| slots.try_take(ip(host))));
        let held = [1, 2, 3, 4, 5].map(grab);
        assert_eq!(held.each_ref().map(Vec::len), [10, 10, 6, 2, 2]);
        drop(held);
        slots.forget_idle_sources();
        assert!(slots.sources().is_empty());
    }

    #[tokio::test(start_paused = true)]
    async fn a_wave_from_one_address_passes_in_turn_and_its_queue_is_bounded() {
        let (slots, mut wave) = (Arc::new(Slots::new(256, 1024)), tokio::task::JoinSet::new());
        for _ in 0..10_000 {
            let slots = slots.clone();
            wave.spawn(async move {
                let _slot = slots.take(ip(1)).await?;
                tokio::time::sleep(Duration::from_millis(100)).await;
                Some(())
            });
        }
        assert!((4096..=4096 + 256).contains(&wave.join_all().await.iter().flatten().count()));
    }
}
