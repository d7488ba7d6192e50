//! `muster api-token`.

use std::time::Duration;

use anyhow::Result;
use clap::Subcommand;
use muster_shared::names::Name;
use reqwest::Method;
use serde_json::json;

use super::client::Client;
use super::output::{done, moment, or_dash, say, show, table};
use crate::api::api_tokens::{ApiTokenRequest, ApiTokenView, NewApiToken};
use crate::world::Role;

#[derive(Subcommand)]
pub enum ApiTokenCommand {
    /// Print a new token, which is never shown again
    Create {
        /// What the audit trail calls it
        name: Name,
        /// What it may do
        #[arg(long, value_enum)]
        role: Role,
        /// How long it is valid [default: until it is revoked]
        #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
        ttl: Option<Duration>,
    },
    /// List the tokens, with their roles
    List,
    /// Make a token useless at once, also for requests that are open
    Revoke {
        /// As `api-token list` shows it
        name: Name,
    },
}

pub async fn run(client: &Client, command: ApiTokenCommand, json: bool) -> Result<()> {
    match command {
        ApiTokenCommand::Create { name, role, ttl } => {
            let request = ApiTokenRequest { name, role, ttl_seconds: ttl.map(|ttl| ttl.as_secs()) };
            show(json, &client.post(&["api-tokens"], &request).await?, |new: &NewApiToken| say(&new.token))
        }
        ApiTokenCommand::List => show(json, &client.get::<Vec<_>>(&["api-tokens"]).await?, |tokens| list(tokens)),
        ApiTokenCommand::Revoke { name } => {
            client.send::<()>(client.request(Method::DELETE, &["api-tokens", name.as_str()])?).await?;
            done(json, json!({ "name": name, "revoked": true }), format!("API token {name} is revoked."))
        }
    }
}

fn list(tokens: &[ApiTokenView]) {
    let row = |token: &ApiTokenView| {
        let (created, expires) = (moment(token.created_at), or_dash(token.expires_at.map(moment)));
        [token.name.to_string(), token.role.to_string(), created, expires, token.author.clone()]
    };
    table("", ["NAME", "ROLE", "CREATED", "EXPIRES", "BY"], tokens.iter().map(row));
}
