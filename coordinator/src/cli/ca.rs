//! `muster ca`.

use anyhow::{Context, Result};
use clap::Subcommand;
use muster_shared::text;

use super::client::Client;
use super::output::{moment, say, show, table};
use crate::api::ca::{CaState, CaStatus, CaView};

#[derive(Subcommand)]
pub enum CaCommand {
    /// List the CAs, and the nodes that still trust an older one
    Status,
    /// Print the current CA in PEM form, for MUSTER_CA_FILE
    Certificate,
    /// Make a new CA and destroy the old one's key. Nodes then refuse a coordinator restored from an earlier backup
    Rotate,
    /// Accept no certificate from an older CA; a node that has one gets a new one when it calls
    Retire,
}

pub async fn run(client: &Client, command: CaCommand, json: bool) -> Result<()> {
    match command {
        CaCommand::Status => show(json, &client.get(&["ca"]).await?, status),
        CaCommand::Certificate => {
            let current = client.get::<CaStatus>(&["ca"]).await?.authorities.pop().context("the fleet has no CA")?;
            show(json, &current, |ca| say(ca.certificate.trim_end()))
        }
        CaCommand::Rotate => show(json, &client.post(&["ca", "rotate"], &()).await?, |all: &CaStatus| {
            say(format!("CA {} is in charge, and nodes are moving to it.", all.authorities.len()));
            say("Take a new backup now: a node that has moved refuses a coordinator restored from an earlier one.");
            say("Then follow the move with `muster ca status`, and end it with `muster ca retire`.");
        }),
        CaCommand::Retire => show(json, &client.post(&["ca", "retire"], &()).await?, status),
    }
}

fn status(CaStatus { authorities, behind }: &CaStatus) {
    let row = |ca: &CaView| {
        let state = format!("{:?}", ca.state).to_lowercase();
        [ca.number.to_string(), format!("{:.12}", ca.fingerprint), moment(ca.created_at), state, ca.nodes.to_string()]
    };
    table("", ["CA", "FINGERPRINT", "CREATED", "STATE", "NODES"], authorities.iter().map(row));
    if !behind.is_empty() {
        say(format!("\nStill trusting an older CA, until they call: {}", text::some_of(behind)));
    } else if authorities.iter().any(|ca| ca.state == CaState::Accepted) {
        say("\nAll nodes have moved; `muster ca retire` ends the rotation.");
    }
}
