//! `muster join-token`.

use std::time::Duration;

use anyhow::Result;
use clap::Subcommand;
use muster_shared::names::{Hostname, Name};
use reqwest::Method;
use serde_json::json;

use super::client::Client;
use super::output::{done, moment, or_dash, say, show, table, yes_no};
use crate::api::views::{NewToken, TokenView};
use crate::engine::TokenRequest;

#[derive(Subcommand)]
pub enum JoinTokenCommand {
    /// Print a new token
    Create {
        /// The pool to join, which must have no provider unless a node is replaced
        #[arg(long)]
        pool: Name,
        /// How long it is valid
        #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = humantime::parse_duration)]
        ttl: Duration,
        /// How many machines can join with it
        #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
        uses: u32,
        /// Give the node this hostname
        #[arg(long)]
        name: Option<Hostname>,
        /// The node gets nothing before `muster node approve`
        #[arg(long)]
        approve: bool,
        /// For a reinstalled machine: it becomes the node NAME, whose old key is then shut out
        #[arg(long, requires = "name", conflicts_with = "approve")]
        replace: bool,
    },
    /// List the tokens that can still be used
    List,
    /// Make a token useless; nodes that have joined with it stay
    Revoke {
        /// Its ID in `muster join-token list`
        id: String,
    },
}

pub async fn run(client: &Client, command: JoinTokenCommand, json: bool) -> Result<()> {
    match command {
        JoinTokenCommand::Create { pool, ttl, uses, name, approve, replace } => {
            let request =
                TokenRequest { pool, ttl_seconds: ttl.as_secs(), uses, name, needs_approval: approve, replace };
            show(json, &client.post(&["join-tokens"], &request).await?, |new: &NewToken| say(&new.token))
        }
        JoinTokenCommand::List => show(json, &client.get::<Vec<_>>(&["join-tokens"]).await?, |tokens| list(tokens)),
        JoinTokenCommand::Revoke { id } => {
            client.send::<()>(client.request(Method::DELETE, &["join-tokens", &id])?).await?;
            done(json, json!({ "id": id, "revoked": true }), format!("Token {id} is revoked."))
        }
    }
}

fn list(tokens: &[TokenView]) {
    let row = |t: &TokenView| {
        [
            t.id.clone(),
            t.pool.to_string(),
            moment(t.expires_at),
            t.uses_left.to_string(),
            or_dash(t.name.as_ref()) + if t.replace { " (replaces it)" } else { "" },
            yes_no(t.needs_approval),
            t.author.clone(),
        ]
    };
    table("", ["ID", "POOL", "EXPIRES", "USES", "NAME", "APPROVAL", "BY"], tokens.iter().map(row));
}
