//! Each of the coordinator's addresses, over each transport.

use std::sync::Arc;

use muster_shared::blob::Hash;
use muster_shared::checkup::Checkup;
use muster_shared::identity::NodeKey;
use muster_shared::names::Endpoint;
use muster_shared::transport::Transport;
use muster_shared::wire::Message;

use crate::link::channel::{CertificateRejected, Shortfall, Stage, try_address};

type Credentials = Option<(NodeKey, Vec<u8>)>;

/// `Ok`: it is this fleet's coordinator; with why it does not take this node for a member, if it does not.
async fn attempt(
    address: Endpoint,
    over: Transport,
    ca: Hash,
    own: Arc<Credentials>,
) -> Result<Option<String>, Shortfall> {
    let credentials = own.as_ref().as_ref().map(|(key, certificate)| (key, certificate.as_slice()));
    let channel = match try_address(&address, over, ca, credentials).await {
        Err(shortfall) if shortfall.cause.is::<CertificateRejected>() => return Ok(Some(shortfall.cause.to_string())),
        tried => tried?,
    };
    let answer = channel.ask(&Message::Confirm(1)).await;
    channel.close(b"checked");
    Ok(match answer {
        Ok((Message::Confirmed(_), ..)) => None,
        Ok((Message::Refused(refusal), ..)) => Some(refusal.reason),
        Ok(_) => Some("this node was removed from its fleet".to_owned()),
        Err(error) => Some(format!("{error:#}")),
    })
}

/// Gives what [`attempt`] found over each way that works.
async fn try_each(
    checkup: &mut Checkup,
    addresses: Vec<Endpoint>,
    ca: Hash,
    own: &Arc<Credentials>,
) -> Vec<Option<String>> {
    let mut attempts = Vec::new();
    for address in addresses {
        for (over, name) in [(Transport::Quic, "QUIC"), (Transport::Tcp, "TCP")] {
            attempts.push((
                format!("{address} over {name}"),
                tokio::spawn(attempt(address.clone(), over, ca, own.clone())),
            ));
        }
    }
    // One way that works is enough, so the others are no faults by themselves.
    let mut answers = Vec::new();
    for (subject, attempt) in attempts {
        match attempt.await {
            Ok(Ok(objection)) => {
                checkup.ok(&subject, "this fleet's coordinator answers");
                answers.push(objection);
            }
            Ok(Err(Shortfall { stage, cause })) => checkup.warn(&subject, &format!("{cause:#}"), remedy(stage)),
            Err(error) => checkup.warn(&subject, &error.to_string(), "try again"),
        }
    }
    answers
}

/// The `former` addresses are mostly dead, so it tries them only if none of the `current` answers.
pub async fn check(checkup: &mut Checkup, [current, former]: [Vec<Endpoint>; 2], ca: Hash, credentials: Credentials) {
    let own = Arc::new(credentials);
    let mut answers = try_each(checkup, current, ca, &own).await;
    if answers.is_empty() {
        answers = try_each(checkup, former, ca, &own).await;
    }
    match answers.iter().min() {
        None => checkup.fault("coordinator", "no address leads to this fleet's coordinator", "mend one of those above"),
        Some(_) if own.is_none() => {}
        Some(None) => checkup.ok("membership", "the coordinator knows this node"),
        Some(Some(why)) => {
            checkup.fault("membership", why, "look for it in `muster nodes`, or join it again with a new token")
        }
    }
}

fn remedy(stage: Stage) -> &'static str {
    match stage {
        Stage::Name => "mend the DNS record, or this machine's resolver",
        Stage::Route => "give this machine a route there",
        Stage::Port => "start the coordinator, or open the port in the firewalls on the way",
        Stage::Handshake => {
            "run `muster doctor` there: it may have been started on the wrong state directory, or an empty one"
        }
    }
}
