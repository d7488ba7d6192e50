//! `muster nodes` and `muster node`.

mod detail;

use anyhow::Result;
use clap::Subcommand;
use muster_shared::names::{Commit, Name};
use reqwest::Method;
use serde_json::json;

use super::client::Client;
use super::output::{done, or_dash, say, show, table};
use super::{pools, tasks, upkeep};
use crate::api::views::NodeView;

#[derive(Subcommand)]
pub enum NodeCommand {
    /// Show all that is known of a node, with diffs if it only reports
    Show {
        /// The node's name
        name: String,
    },
    /// Show the end of its journal
    Logs(tasks::Logs),
    /// Let in a node whose token requires approval
    Approve {
        /// The node's name
        name: String,
    },
    /// Move its VIPs away, take it out of all backends, and wait for its connections to end
    Drain(upkeep::OneNode),
    /// End a drain
    Undrain(upkeep::OneNode),
    /// Drain it, reboot it, and wait for a new boot ID and for health
    Reboot(upkeep::Reboot),
    /// Bring up another machine in its pool, then drain this one and let it go
    Replace(upkeep::Replace),
    /// Shut a node out at once; it puts back what was there before Muster
    Remove {
        /// The node's name
        name: String,
        /// Leave its files, hostname and keepalived as they are
        #[arg(long)]
        keep_files: bool,
        /// Allow its machine to be deleted, if it is a cloud's; such a node is drained first
        #[arg(long)]
        allow_destroy: bool,
    },
    /// Stop trying to clean the machine of a node that has left, because it is gone for good
    Forget {
        /// The machine's address, or the name that its node had
        machine: String,
    },
}

pub async fn run(client: &Client, command: NodeCommand, json: bool) -> Result<()> {
    match command {
        NodeCommand::Show { name } => show(json, &client.get(&["nodes", &name]).await?, detail::print)?,
        NodeCommand::Logs(logs) => tasks::logs(client, logs, json).await?,
        NodeCommand::Drain(node) => upkeep::drain(client, node, json).await?,
        NodeCommand::Undrain(node) => upkeep::undrain(client, node, json).await?,
        NodeCommand::Reboot(reboot) => upkeep::reboot(client, reboot, json).await?,
        NodeCommand::Replace(replace) => upkeep::replace(client, replace, json).await?,
        NodeCommand::Forget { machine } => {
            client.send::<()>(client.request(Method::DELETE, &["machines", &machine])?).await?;
            done(json, json!({ "machine": machine, "forgotten": true }), format!("{machine} is forgotten."))?;
        }
        NodeCommand::Approve { name } => {
            client.post::<()>(&["nodes", &name, "approve"], &()).await?;
            done(json, json!({ "name": name, "approved": true }), format!("{name} is approved."))?;
        }
        NodeCommand::Remove { name, keep_files, allow_destroy } => {
            let request = client.request(Method::DELETE, &["nodes", &name])?;
            let crate::api::nodes::Removal { removed } =
                client.send(request.query(&[("keep_files", keep_files), ("allow_destroy", allow_destroy)])).await?;
            let sentence = match removed {
                true => format!("{name} is removed."),
                false => format!("{name} is being drained, shut down and deleted. The next apply may fill its place."),
            };
            done(json, json!({ "name": name, "removed": removed }), sentence)?;
        }
    }
    Ok(())
}

pub async fn list(client: &Client, only: Option<Name>, json: bool) -> Result<()> {
    let mut nodes: Vec<NodeView> = client.get(&["nodes"]).await?;
    if let Some(name) = only {
        let pool = pools::find(client, &name).await?;
        nodes.retain(|node| node.pool == pool.name);
    }
    show(json, &nodes, |nodes| print(nodes))
}

fn print(nodes: &[NodeView]) {
    if nodes.is_empty() {
        return say("No nodes yet.");
    }
    let row = |node: &NodeView| {
        let commit = or_dash(node.commit.as_ref().map(Commit::short));
        let (name, pool, state) = (node.name.to_string(), node.pool.to_string(), node.state.to_string());
        [
            name,
            pool,
            or_dash(node.address),
            or_dash(node.transport),
            state,
            health(node).to_owned(),
            commit,
            or_dash(node.revision),
            trouble(node),
        ]
    };
    table(
        "",
        ["NAME", "POOL", "ADDRESS", "LINK", "STATE", "HEALTH", "AGENT", "REVISION", "REASON"],
        nodes.iter().map(row),
    );
}

/// All that is wrong with a node, or that it waits for.
pub fn trouble(node: &NodeView) -> String {
    [&node.drained.then(|| "drained".to_owned()), &node.reason, &node.health_reason]
        .into_iter()
        .flatten()
        .chain(&node.warnings)
        .cloned()
        .collect::<Vec<_>>()
        .join("; ")
}

fn health(node: &NodeView) -> &'static str {
    match (node.online, node.healthy) {
        (false, _) => "-",
        (_, true) => "healthy",
        (_, false) => "unhealthy",
    }
}
