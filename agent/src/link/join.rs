//! Getting a certificate: for the first time with a token, and later without.

use anyhow::{Result, bail};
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

/// The error for any answer but the wanted one.
pub fn unwanted(answer: Message) -> anyhow::Error {
    match answer {
        Message::Refused(refusal) => Refused(refusal).into(),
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
    let known = Identity::read(layout)?;
    let key = match &known {
        Some(identity) if identity.ca != token.ca => bail!("the stored token is for another fleet"),
        Some(identity) => identity.node_key()?,
        None => application.key(layout)?,
    };
    let channel = dialer.dial(&token.addresses, token.ca, None).await?;
    let answer = ask(&channel, &key, Some(token.secret), hostname).await;
    channel.close(b"joined");
    match answer {
        Ok(Joined { node, certificate }) => {
            let (advertised, name, fleet) = known.map(|old| (old.advertised, old.name, old.fleet)).unwrap_or_default();
            let (ca, addresses, key) = (token.ca, token.addresses, key.pkcs8().to_vec());
            layout.forget(Departure::FILE)?;
            // Power fails before or after this line: the token is presented again with the same key, which is free.
            Identity { ca, addresses, advertised, key, certificate, node, name, fleet }.write(layout)?;
        }
        Err(error) => match (error.downcast_ref(), error.downcast_ref::<Dismissed>()) {
            (Some(Refused(Refusal { reason, permanent: true })), _) => {
                Rejection { reason: reason.clone() }.write(layout)?
            }
            (_, Some(dismissed)) if known.is_none() => Rejection { reason: dismissed.to_string() }.write(layout)?,
            // After a dismissal of the old identity, the token is still good for a new one.
            _ => return Err(error),
        },
    }
    application.close(layout)
}

pub async fn renew(layout: &Layout, channel: &Channel, identity: &Identity, hostname: String) -> Result<()> {
    let Joined { node, certificate } = ask(channel, &identity.node_key()?, None, hostname).await?;
    Identity { node, certificate, ..identity.clone() }.write(layout)?;
    tracing::info!("renewed this node's certificate");
    Ok(())
}
