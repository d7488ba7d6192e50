//! A lease that renews itself, and knows by its own clock when it may have run out.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use nix::time::{ClockId, clock_gettime};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::sleep;

use super::kv::{self, SHORT, number};
use super::{EtcdError, Gateway};

#[derive(Default, Deserialize)]
#[serde(default)]
struct Granted {
    #[serde(rename = "ID", deserialize_with = "number")]
    id: i64,
    /// 0 if the lease is gone.
    #[serde(rename = "TTL", deserialize_with = "number")]
    seconds: i64,
}

#[derive(Deserialize)]
struct Renewed {
    result: Granted,
}

/// Unlike `Instant`, this goes on while the machine is suspended.
fn now() -> Duration {
    clock_gettime(ClockId::CLOCK_BOOTTIME).map_or(Duration::MAX, Duration::from)
}

/// Once it is not held, it never is again.
#[derive(Clone)]
pub struct Lease {
    gateway: Gateway,
    id: i64,
    held_until: Arc<watch::Sender<Duration>>,
}

impl Lease {
    /// It is renewed until it is lost or given up.
    pub async fn take(gateway: &Gateway, length: Duration) -> Result<Self, EtcdError> {
        // etcd counts from when a request arrives, and so never gives the lease away before this. The tenth is for
        // a call that has just passed the check.
        let sure = length - length / 10;
        let asked_at = now();
        let Granted { id, .. } = gateway.call("lease/grant", &json!({ "TTL": length.as_secs() }), SHORT).await?;
        let held_until = Arc::new(watch::Sender::new(asked_at.saturating_add(sure)));
        let lease = Self { gateway: gateway.clone(), id, held_until };
        let renewed = lease.clone();
        gateway.spawn(async move { renewed.during(renewed.renew(length / 5, sure)).await });
        Ok(lease)
    }

    async fn renew(&self, interval: Duration, sure: Duration) {
        let (request, mut pause) = (json!({ "ID": self.id.to_string() }), interval);
        loop {
            sleep(pause).await;
            let asked_at = now();
            pause = match self.gateway.call("lease/keepalive", &request, (sure / 3).min(SHORT)).await {
                Ok(Renewed { result: Granted { seconds: 1.., .. } }) => {
                    self.held_until.send_modify(|until| {
                        *until = if now() < *until { asked_at.saturating_add(sure) } else { Duration::ZERO }
                    });
                    interval
                }
                Ok(_) => return self.abandon(),
                Err(_) => Duration::from_millis(100),
            };
        }
    }

    pub fn id(&self) -> i64 {
        self.id
    }

    pub fn is_held(&self) -> bool {
        now() < *self.held_until.borrow()
    }

    pub async fn lost(&self) {
        let mut held_until = self.held_until.subscribe();
        loop {
            let left = held_until.borrow_and_update().saturating_sub(now());
            if left.is_zero() {
                return;
            }
            let _ = tokio::time::timeout(left, held_until.changed()).await;
        }
    }

    /// Runs `work`, and looks at the clock before each of its steps. So a process that was paused past the end of
    /// the lease takes no further one.
    pub async fn during<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let (mut work, mut lost) = (pin!(work), pin!(self.lost()));
        poll_fn(|context| match !self.is_held() || lost.as_mut().poll(context).is_ready() {
            true => Poll::Ready(None),
            false => work.as_mut().poll(context).map(Some),
        })
        .await
    }

    /// Sets a key that goes with the lease.
    pub async fn put(&self, key: &str, value: &[u8]) -> Result<(), EtcdError> {
        let request = json!({ "success": [kv::put(key, value, self.id)] });
        self.gateway.call::<Value>("kv/txn", &request, SHORT).await.map(drop)
    }

    /// Stops acting on the lease, and leaves it to run out.
    pub fn abandon(&self) {
        self.held_until.send_replace(Duration::ZERO);
    }

    /// Spares the others the wait, if etcd can be reached.
    pub async fn give_up(&self) {
        self.abandon();
        let request = json!({ "ID": self.id.to_string() });
        let _ = self.gateway.call::<Value>("lease/revoke", &request, Duration::from_secs(1)).await;
    }
}
