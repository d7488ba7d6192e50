//! Getting a certificate: for the first time with a token, and later without.

use anyhow::Result;
use muster_shared::identity::NodeKey;
use muster_shared::token::Secret;
use muster_shared::wire::{Dismissal, Join, Joined, Message, Refusal};

use super::channel::{Channel, Dialer};
use crate::layout::Layout;
use crate::membership::{Application, Departure, Identity, Rejection};
use crate::record::Record;

/// Comes as an error, so that it ends whatever was under way.
#[derive(Debug, thiserror::Error)]
#[error("this node was removed from its fleet")]
pub struct Dismissed(pub Dismissal);

#[derive(Debug, thiserror::Error)]
#[error("the coordinator refused this node: {}", .0.reason)]
pub struct Refused(pub Refusal);

/// The coordinator may have taken the new key, and would then dismiss the old one.
#[derive(Debug, thiserror::Error)]
#[error("cannot get a new identity")]
pub struct Unsettled;

/// The error for any answer but the wanted one.
pub fn unwanted(answer: Message) -> anyhow::Error {
    match answer {
        Message::Refused(refusal) => Refused(refusal).into(),
        Message::Duplicate(reason) => Refused(Refusal { reason, permanent: false }).into(),
        Message::Dismissed(dismissal) => Dismissed(dismissal).into(),
        other => anyhow::anyhow!("the coordinator answered with a frame of kind {}", other.kind()),
    }
}

async fn ask(channel: &Channel, key: &NodeKey, secret: Option<Secret>, hostname: String) -> Result<Joined> {
    let join = Join { key: key.public(), proof: key.prove(&channel.binding()?), secret, hostname };
    match channel.ask(&Message::Join(join)).await?.0 {
        Message::Joined(joined) => Ok(joined),
        other => Err(unwanted(other)),
    }
}

/// Presents the stored token. `Ok` means that it is spent: there is an [`Identity`] or a [`Rejection`].
pub async fn apply(layout: &Layout, dialer: &mut Dialer, mut application: Application, hostname: String) -> Result<()> {
    let token = application.token()?;
    let known = if application.is_for_new_identity { None } else { Identity::read(layout)? };
    // A member trusts its own CA, whichever the token names: an older one may have been lost, and a newer one is signed.
    let (key, ca) = match &known {
        Some(identity) => (identity.node_key()?, identity.ca),
        None => (application.key(layout)?, token.ca),
    };
    let channel = dialer.dial(&token.addresses, ca, None).await?;
    let answer = ask(&channel, &key, Some(token.secret), hostname).await;
    channel.close(b"joined");
    match answer {
        Ok(joined) => {
            let identity = known.unwrap_or_else(|| Identity {
                ca,
                former_cas: Vec::new(),
                addresses: Vec::new(),
                advertised: Vec::new(),
                formerly_advertised: Vec::new(),
                key: key.pkcs8().to_vec(),
                certificate: Vec::new(),
                expires_at: 0,
                node: joined.node.clone(),
                name: None,
                pool: None,
                fleet: None,
            });
            let identity = identity.sent_to(token.addresses).certified(joined)?;
            layout.forget(Departure::FILE)?;
            // Power fails before or after this line: the token is presented again with the same key, which is free.
            identity.write(layout)?;
        }
        Err(error) => match (error.downcast_ref(), error.downcast_ref::<Dismissed>()) {
            (Some(Refused(Refusal { reason, permanent: true })), _) => {
                Rejection { reason: reason.clone() }.write(layout)?
            }
            (_, Some(dismissed)) if known.is_none() => Rejection { reason: dismissed.to_string() }.write(layout)?,
            _ if application.is_for_new_identity => return Err(error.context(Unsettled)),
            // After a dismissal of the old identity, the token is still good for a new one.
            _ => return Err(error),
        },
    }
    application.close(layout)
}

/// The identity with a new certificate. It is not stored yet.
pub async fn renew(channel: &Channel, identity: &Identity, hostname: String) -> Result<Identity> {
    identity.clone().certified(ask(channel, &identity.node_key()?, None, hostname).await?)
}
