//! `muster webhook`.

use anyhow::Result;
use clap::Subcommand;
use muster_shared::names::Name;

use super::client::Client;
use super::output::{say, show};
use crate::api::webhooks::DeliveryView;

#[derive(Subcommand)]
pub enum WebhookCommand {
    /// Have the coordinator send a test notice, and show what came of it
    Test {
        /// The name in [webhooks.NAME]
        name: Name,
    },
}

pub async fn run(client: &Client, WebhookCommand::Test { name }: WebhookCommand, json: bool) -> Result<()> {
    let delivery: DeliveryView = client.post(&["webhooks", name.as_str(), "test"], &()).await?;
    show(json, &delivery, |_| say(format!("Webhook {name} has taken the test.")))
}
