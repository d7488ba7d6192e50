//! Joins and renewals: all that a peer without a certificate can ask for.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use muster_shared::wire::{Join, Message};

use super::rate::{Rate, source};
use super::{Links, Peer, STORED, refusal};
use crate::engine::{Admission, Engine};

/// The refused joins that one source may have.
pub const FAILURES: Rate = Rate { interval: Duration::from_secs(1), burst: 20 };

pub(super) async fn answer(links: &Links, peer: &Peer, Join { key, proof, secret, hostname }: Join) -> Result<Message> {
    let (caller, engine) = (peer.line.caller(), &links.daemon.engine);
    ensure!(key.is_proved_by(&caller.binding, &proof), "the peer does not hold the key that it named");
    let source = source(caller.remote.ip());
    // Members and good tokens may share their address with whoever fails.
    if !links.failed_joins.spend(source, 0, Instant::now()).is_zero() {
        let is_known = engine.read(move |engine, _| {
            let world = &engine.world;
            world.seen.by_key.contains_key(&key)
                || world.tombstones.contains_key(&key.to_string())
                || secret.is_some_and(|secret| world.join_tokens.contains_key(&secret.hash()))
        });
        if !is_known.await? {
            return Ok(refusal("too many joins from this address have failed, and this one would too"));
        }
    }
    links.pace(peer, key, STORED).await?;
    let join = move |engine: &mut Engine, now| engine.join(key, secret, &hostname, now);
    // A renewal stores nothing, so it goes on while the store fails.
    let admission = if secret.is_some() { engine.change(join).await? } else { engine.observe(join).await? };
    if !matches!(admission, Admission::Admitted(_)) {
        links.failed_joins.spend(source, 1, Instant::now());
    }
    Ok(match admission.into_result() {
        Ok(node) => Message::Joined(links.daemon.authority.certify(node, key)?),
        Err(refusal) => *refusal,
    })
}
