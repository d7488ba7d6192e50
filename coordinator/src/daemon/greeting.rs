//! Holds a greeting back while the engine finds out whether the node's open session is alive.

use std::net::SocketAddr;
use std::time::Duration;

use muster_shared::identity::PublicKey;
use muster_shared::wire::{Greeting, Refusal, Welcome};

use super::{Handle, Unavailable};
use crate::engine::Admission;

const POLL: Duration = Duration::from_millis(200);
/// While the store fails no roll call goes out, and only the end of the open session settles the matter.
const MOST_POLLS: usize = 100;

impl Handle {
    /// See [`crate::engine::Engine::greet`].
    pub async fn greet(
        &self,
        key: PublicKey,
        link: (u64, SocketAddr),
        greeting: Greeting,
    ) -> Result<Admission<Welcome>, Unavailable> {
        let mut arrived = None;
        for _ in 0..MOST_POLLS {
            let greeting = greeting.clone();
            let asked = self.observe(move |engine, now| {
                let arrived = arrived.unwrap_or(now.up);
                (arrived, engine.greet(key, link, greeting, arrived, now))
            });
            match asked.await? {
                (_, Some(admission)) => return Ok(admission),
                (at, None) => arrived = Some(at),
            }
            tokio::time::sleep(POLL).await;
        }
        let reason = "this node has a session already, and the coordinator cannot tell whether it is alive".to_owned();
        Ok(Admission::Refused(Refusal { reason, permanent: false }))
    }
}
