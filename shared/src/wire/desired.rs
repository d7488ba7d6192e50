//! A desired state as frames: each resource in its own, so that one unknown kind spoils nothing else.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Message, WireError, codec};
use crate::blob::{self, Hash};
use crate::desired::{Desired, Header, Release, Resource, ResourceKey};

/// The most resources on one node.
pub const MAX_RESOURCES: usize = 20_000;

/// The envelope that every build can read, whatever is inside.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ResourceFrame {
    pub key: ResourceKey,
    pub kind: String,
    pub body: Vec<u8>,
}

impl ResourceFrame {
    pub fn of(resource: &Resource) -> Result<Self, WireError> {
        let (kind, body) = match resource {
            Resource::Hostname(spec) => ("hostname", codec::encode(spec)),
            Resource::File(spec) => ("file", codec::encode(spec)),
            Resource::Keepalived(spec) => ("keepalived", codec::encode(spec)),
            Resource::Check(spec) => ("check", codec::encode(spec)),
            Resource::Vip(spec) => ("vip", codec::encode(spec)),
            Resource::Balancer(spec) => ("balancer", codec::encode(spec)),
            Resource::Packages(spec) => ("packages", codec::encode(spec)),
            Resource::Service(spec) => ("service", codec::encode(spec)),
            Resource::Sysctl(spec) => ("sysctl", codec::encode(spec)),
            Resource::Firewall(spec) => ("firewall", codec::encode(spec)),
            Resource::Export(spec) => ("export", codec::encode(spec)),
            Resource::Drain => ("drain", Ok(Vec::new())),
            Resource::Held { reason, .. } => ("held", codec::encode(reason)),
            Resource::Unknown { kind, .. } => (kind.as_str(), Ok(Vec::new())),
        };
        let body = body.map_err(|_| WireError::Protocol("a resource cannot be encoded"))?;
        Ok(Self { key: resource.key(), kind: kind.to_owned(), body })
    }

    /// A body that this build cannot read counts as an unknown kind.
    pub fn into_resource(self) -> Resource {
        let Self { key, kind, body } = self;
        let known = match kind.as_str() {
            "hostname" => codec::decode(&body).map(Resource::Hostname).ok(),
            "file" => codec::decode(&body).map(Resource::File).ok(),
            "keepalived" => codec::decode(&body).map(Resource::Keepalived).ok(),
            "check" => codec::decode(&body).map(Resource::Check).ok(),
            "vip" => codec::decode(&body).map(Resource::Vip).ok(),
            "balancer" => codec::decode(&body).map(Resource::Balancer).ok(),
            "packages" => codec::decode(&body).map(Resource::Packages).ok(),
            "service" => codec::decode(&body).map(Resource::Service).ok(),
            "sysctl" => codec::decode(&body).map(Resource::Sysctl).ok(),
            "firewall" => codec::decode(&body).map(Resource::Firewall).ok(),
            "export" => codec::decode(&body).map(Resource::Export).ok(),
            "drain" => body.is_empty().then_some(Resource::Drain),
            "held" => codec::decode(&body).map(|reason| Resource::Held { key: key.clone(), reason }).ok(),
            _ => None,
        };
        known.unwrap_or(Resource::Unknown { key, kind })
    }
}

/// The [`crate::desired::Header::digest`] of a state with this content.
pub fn digest(enforce: bool, confirm_timeout: Duration, agent: Option<&Release>, resources: &[Resource]) -> Hash {
    digest_of_digests(enforce, confirm_timeout, agent, resources.iter().map(resource_digest))
}

pub fn resource_digest(resource: &Resource) -> Hash {
    // Encoding these types into memory cannot fail.
    Hash::of(&codec::encode(resource).unwrap_or_default())
}

/// The same as [`digest`], from each resource's [`resource_digest`].
pub fn digest_of_digests(
    enforce: bool,
    confirm_timeout: Duration,
    agent: Option<&Release>,
    resources: impl Iterator<Item = Hash>,
) -> Hash {
    let mut bytes = codec::encode(&(enforce, confirm_timeout, agent)).unwrap_or_default();
    resources.for_each(|digest| bytes.extend_from_slice(&digest.0));
    Hash::of(&bytes)
}

/// The frames of a whole desired state, end to end.
pub fn frames(desired: &Desired) -> Result<Vec<u8>, WireError> {
    let resources = desired.resources.iter().map(resource_frame).collect::<Result<Vec<_>, _>>()?;
    let inline = desired.inline.values().cloned();
    frames_around(desired.header.clone(), desired.agent.clone(), resources.iter().map(Vec::as_slice), inline)
}

pub fn resource_frame(resource: &Resource) -> Result<Vec<u8>, WireError> {
    Message::Resource(ResourceFrame::of(resource)?).encode()
}

/// The same as [`frames`], from each resource's [`resource_frame`].
pub fn frames_around<'a>(
    header: Header,
    agent: Option<Release>,
    resources: impl IntoIterator<Item = &'a [u8]>,
    inline: impl IntoIterator<Item = Vec<u8>>,
) -> Result<Vec<u8>, WireError> {
    let mut bytes = Message::DesiredBegin(header).encode()?;
    if let Some(release) = agent {
        bytes.extend(Message::Release(release).encode()?);
    }
    resources.into_iter().for_each(|frame| bytes.extend_from_slice(frame));
    for content in inline {
        bytes.extend(Message::Inline(content).encode()?);
    }
    bytes.extend(Message::DesiredEnd.encode()?);
    Ok(bytes)
}

/// Puts a desired state together from its frames. One that never ends is never seen.
#[derive(Debug, Default)]
pub struct Assembler {
    draft: Option<Desired>,
    keys: BTreeSet<ResourceKey>,
    inline_bytes: u64,
}

impl Assembler {
    /// Takes any frame of a session, and ignores those that are no part of a desired state.
    pub fn push(&mut self, message: Message) -> Result<Option<Desired>, WireError> {
        match (message, &mut self.draft) {
            (Message::DesiredBegin(header), _) => {
                let draft = Desired { header, agent: None, resources: Vec::new(), inline: BTreeMap::new() };
                *self = Self { draft: Some(draft), ..Self::default() };
            }
            (Message::Release(release), Some(draft)) => draft.agent = Some(release),
            (Message::Resource(frame), Some(draft)) => {
                let resource = frame.into_resource();
                if !self.keys.insert(resource.key()) || self.keys.len() > MAX_RESOURCES {
                    return Err(WireError::Protocol("a desired state has a resource twice, or too many"));
                }
                draft.resources.push(resource);
            }
            (Message::Inline(content), Some(draft)) => {
                // Past the limit it is dropped, and fetched like any other blob.
                self.inline_bytes += content.len() as u64;
                if self.inline_bytes <= blob::MAX_INLINE_TOTAL {
                    draft.inline.insert(Hash::of(&content), content);
                }
            }
            (Message::DesiredEnd, Some(_)) => return Ok(std::mem::take(self).draft),
            (Message::Release(_) | Message::Resource(_) | Message::Inline(_) | Message::DesiredEnd, None) => {
                return Err(WireError::Protocol("part of a desired state came without its beginning"));
            }
            _ => {}
        }
        Ok(None)
    }
}
