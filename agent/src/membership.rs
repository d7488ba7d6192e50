//! What ties this machine to a fleet: a token on its way in, an identity, and why it is out.

use anyhow::{Context, Result, bail};
use muster_shared::blob::Hash;
use muster_shared::durable::base64_bytes;
use muster_shared::identity::{NodeKey, fingerprint, heir};
use muster_shared::names::{Endpoint, Hostname, Name, NodeId};
use muster_shared::token::JoinToken;
use muster_shared::wire::{Credential, Joined, Place};
use serde::{Deserialize, Serialize};

use crate::daemon;
use crate::layout::Layout;
use crate::link::channel::Dialer;
use crate::record::{Record, record};

const MOST_FORMER_ADDRESSES: usize = 16;

/// It exists from the first certificate until the node leaves. Installers take it to mean "in some fleet".
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    /// The only CA that this node obeys, along with those that it has signed.
    pub ca: Hash,
    /// The fleet's CAs before that one. They only tell that an old token is of this fleet.
    pub former_cas: Vec<Hash>,
    /// From the token.
    pub addresses: Vec<Endpoint>,
    /// From the coordinator's last list, with the one that the link had then.
    pub advertised: Vec<Endpoint>,
    /// From earlier lists, the latest first. A list leaves out a coordinator that is down, and that may come back.
    #[serde(default)]
    pub formerly_advertised: Vec<Endpoint>,
    #[serde(with = "base64_bytes")]
    pub key: Vec<u8>,
    #[serde(with = "base64_bytes")]
    pub certificate: Vec<u8>,
    /// Of the certificate, in seconds since 1970.
    pub expires_at: i64,
    pub node: NodeId,
    pub name: Option<Hostname>,
    pub pool: Option<Name>,
    pub fleet: Option<Name>,
}

impl Identity {
    pub fn all_addresses(&self) -> Vec<Endpoint> {
        let others = self.advertised.iter().filter(|address| !self.addresses.contains(address));
        self.addresses.iter().chain(others).cloned().collect()
    }

    /// With a new list of the coordinator's addresses, which came over a link to `in_use`.
    pub fn told_of(self, mut advertised: Vec<Endpoint>, in_use: &Endpoint) -> Self {
        if !advertised.contains(in_use) && !self.addresses.contains(in_use) {
            advertised.push(in_use.clone());
        }
        let earlier = self.all_addresses();
        Self { advertised, ..self }.remembering(earlier)
    }

    /// With the addresses of a new token.
    pub fn sent_to(self, addresses: Vec<Endpoint>) -> Self {
        let earlier = self.all_addresses();
        Self { addresses, ..self }.remembering(earlier)
    }

    fn remembering(self, earlier: Vec<Endpoint>) -> Self {
        let current = self.all_addresses();
        let left_out = earlier.into_iter().chain(self.formerly_advertised).filter(|one| !current.contains(one));
        Self { formerly_advertised: left_out.take(MOST_FORMER_ADDRESSES).collect(), ..self }
    }

    pub fn credential(&self) -> Credential {
        Credential { ca: self.ca, expires_at: self.expires_at }
    }

    pub fn place(&self) -> Option<Place> {
        Some(Place { node: self.node.clone(), name: self.name.clone()?, pool: self.pool.clone()? })
    }

    /// With a new certificate, and with its trust moved on to the fleet's newest CA.
    pub fn certified(self, Joined { node, certificate, expires_at, authorities }: Joined) -> Result<Self> {
        let ca = heir(self.ca, &authorities)
            .context("the coordinator's CA is not signed by the one that this node trusts")?;
        let former_cas = authorities.iter().map(|former| fingerprint(former)).filter(|former| *former != ca).collect();
        Ok(Self { ca, former_cas, certificate, expires_at, node, ..self })
    }

    /// A CA that this node has never seen may be one that it has missed. Then the token's coordinator can show that.
    fn is_of_the_fleet_of(&self, token: &JoinToken) -> bool {
        let handshake =
            async { Dialer::default().dial(&token.addresses, self.ca, None).await.map(|link| link.close(b"known")) };
        self.ca == token.ca || self.former_cas.contains(&token.ca) || daemon::block_on(handshake).is_ok()
    }

    pub fn node_key(&self) -> Result<NodeKey> {
        NodeKey::from_pkcs8(self.key.clone()).context("identity.json is damaged")
    }
}

/// A token that the coordinator has not answered yet.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Application {
    token: String,
    /// Empty until the first attempt, so that machines made from one image get different keys.
    #[serde(with = "base64_bytes")]
    key: Vec<u8>,
    /// It is to take the place of any identity that the machine has.
    #[serde(rename = "new_identity")]
    pub is_for_new_identity: bool,
}

impl Application {
    pub fn token(&self) -> Result<JoinToken> {
        self.token.parse().context("join.json is damaged")
    }

    /// The key is on disk before it is ever shown, so that a join which is cut off costs no second use of the token.
    pub fn key(&mut self, layout: &Layout) -> Result<NodeKey> {
        if self.key.is_empty() {
            self.key = NodeKey::generate()?.pkcs8().to_vec();
            self.write(layout)?;
        }
        NodeKey::from_pkcs8(self.key.clone()).context("join.json is damaged")
    }

    /// Deletes the token, unless another has taken its place meanwhile.
    pub fn close(&self, layout: &Layout) -> Result<()> {
        if Self::read(layout)?.is_some_and(|stored| stored.token == self.token) {
            layout.forget(Self::FILE)?;
        }
        Ok(())
    }
}

/// Why the last token was turned down for good.
#[derive(Serialize, Deserialize)]
pub(crate) struct Rejection {
    pub reason: String,
}

/// The node has been removed from its fleet.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Departure {
    pub keep_files: bool,
    /// The files are dealt with, and the identity is gone.
    pub complete: bool,
}

record!(Identity, "identity.json");
record!(Application, "join.json");
record!(Rejection, "rejection.json");
record!(Departure, "departure.json");

/// Stores a token for the agent to present.
pub fn offer(layout: &Layout, token: &JoinToken) -> Result<()> {
    if let Some(identity) = Identity::read(layout)?
        && Departure::read(layout)?.is_none()
        && !identity.is_of_the_fleet_of(token)
    {
        let fleet = identity.fleet.map_or_else(String::new, |fleet| format!(" ({fleet})"));
        bail!(
            "this machine belongs to another fleet{fleet} than the token's, and nothing was changed; \
             to move it, run `muster-agent uninstall` first"
        );
    }
    store(layout, token, false)
}

/// The same, for a new key. The old identity stays until the coordinator has taken the token.
pub(crate) fn offer_for_new_identity(layout: &Layout, token: &JoinToken) -> Result<()> {
    store(layout, token, true)
}

fn store(layout: &Layout, token: &JoinToken, is_for_new_identity: bool) -> Result<()> {
    // The coordinator may already know the key of an earlier attempt.
    let earlier = Application::read(layout).ok().flatten().filter(|earlier| {
        earlier.is_for_new_identity == is_for_new_identity
            && earlier.token().is_ok_and(|earlier| earlier.ca == token.ca)
    });
    layout.forget(Rejection::FILE)?;
    let key = earlier.map(|earlier| earlier.key).unwrap_or_default();
    Ok(Application { token: token.reveal(), key, is_for_new_identity }.write(layout)?)
}

/// Why a machine with no identity and no token is in no fleet.
pub(crate) fn why_idle(layout: &Layout) -> String {
    let past = match (Rejection::read(layout), Departure::read(layout)) {
        (Ok(Some(rejection)), _) => format!("the coordinator refused the join token: {}", rejection.reason),
        (_, Ok(Some(_))) => "this node was removed from its fleet".to_owned(),
        _ => "this machine has not joined a fleet".to_owned(),
    };
    format!("{past}; it needs a token from `muster join-token create`")
}

#[cfg(test)]
mod tests {
    use muster_shared::token::Secret;

    use super::*;

    fn token(ca: u8, secret: u8) -> JoinToken {
        JoinToken { addresses: vec!["ctl:7447".parse().unwrap()], ca: Hash([ca; 32]), secret: Secret([secret; 16]) }
    }

    #[test]
    fn addresses_that_a_list_leaves_out_are_kept_up_to_a_limit() {
        use muster_shared::durable::Stored;

        let at = |host: usize| format!("ctl-{host}:7447").parse::<Endpoint>().unwrap();
        let stored = Identity::from_json(include_bytes!("record/tests/identity.json")).unwrap();
        let joined = Identity { addresses: vec![at(0)], advertised: vec![], formerly_advertised: vec![], ..stored };
        let lists = |identity: &Identity| (identity.all_addresses(), identity.formerly_advertised.clone());

        let one_is_down = joined.told_of(vec![at(0), at(1), at(2)], &at(0)).told_of(vec![at(2)], &at(2));
        assert_eq!(lists(&one_is_down), (vec![at(0), at(2)], vec![at(1)]));
        let unlisted_in_use = one_is_down.told_of(vec![at(3)], &at(1));
        assert_eq!(lists(&unlisted_in_use), (vec![at(0), at(3), at(1)], vec![at(2)]));
        let years_later = (4..=100).fold(unlisted_in_use, |known, host| known.told_of(vec![at(host)], &at(host)));
        assert_eq!(lists(&years_later), (vec![at(0), at(100)], (84..100).rev().map(at).collect()));
        let (current, former) = lists(&years_later.sent_to(vec![at(99)]));
        assert_eq!((&current[..], &former[..2]), (&[at(99), at(100)][..], &[at(0), at(98)][..]));
    }

    #[test]
    fn a_second_token_keeps_the_key_only_within_one_fleet() {
        let root = tempfile::tempdir().unwrap();
        let layout = Layout::new(Some(root.path().into()));
        layout.prepare().unwrap();
        let key_after = |token| {
            offer(&layout, &token).unwrap();
            Application::read(&layout).unwrap().unwrap().key(&layout).unwrap().public()
        };
        let first = key_after(token(1, 1));
        assert_eq!(key_after(token(1, 2)), first);
        assert_ne!(key_after(token(2, 3)), first);
    }
}
