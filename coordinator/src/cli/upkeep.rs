//! `muster node drain`, `undrain`, `reboot` and `replace`. The coordinator does the work; these ask, and then wait.

use std::time::Duration;

use anyhow::{Result, bail};
use clap::Args;
use muster_shared::names::{Name, NodeId};
use reqwest::Method;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::client::{Client, Unreachable};
use super::output::{self, remark};
use crate::api::upkeep::{RebootRequest, Subject, UpkeepView};

const POLL: Duration = Duration::from_millis(50);

#[derive(Args)]
pub struct Waiting {
    /// How long to wait; the work goes on afterwards [default: until it has ended]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    timeout: Option<Duration>,
    /// Ask for it, and do not wait
    #[arg(long, conflicts_with = "timeout")]
    no_wait: bool,
}

#[derive(Args)]
pub struct OneNode {
    /// The node's name
    name: String,
    #[command(flatten)]
    waiting: Waiting,
}

#[derive(Args)]
pub struct Replace {
    #[command(flatten)]
    node: OneNode,
    /// Allow the old machine to be deleted, if it is a cloud's
    #[arg(long)]
    allow_destroy: bool,
    /// Call it off, unless the old node has begun to leave
    #[arg(long)]
    cancel: bool,
}

#[derive(Args)]
pub struct Reboot {
    /// The node's name
    #[arg(required_unless_present = "pool", conflicts_with = "pool")]
    name: Option<String>,
    /// Every node of this pool, one after the other; the first that fails stops the rest
    #[arg(long)]
    pool: Option<Name>,
    /// Call off the reboots that have not begun
    #[arg(long)]
    cancel: bool,
    #[command(flatten)]
    waiting: Waiting,
}

struct Watch<'a> {
    client: &'a Client,
    waiting: &'a Waiting,
    began: Instant,
    said: (String, Instant),
}

impl<'a> Watch<'a> {
    fn new(client: &'a Client, waiting: &'a Waiting) -> Self {
        Self { client, waiting, began: Instant::now(), said: (String::new(), Instant::now()) }
    }

    /// Gives the node as it is once nothing is `pending`, or `None` if it has left.
    async fn until(&mut self, id: &NodeId, pending: fn(&UpkeepView) -> &Option<String>) -> Result<Option<UpkeepView>> {
        loop {
            let reason = match self.client.get::<Option<UpkeepView>>(&["nodes", id.as_str(), "maintenance"]).await {
                Ok(Some(view)) => match pending(&view).as_ref().filter(|_| !self.waiting.no_wait) {
                    Some(reason) => format!("{}: {reason}", view.name),
                    None => return Ok(Some(view)),
                },
                Ok(None) => return Ok(None),
                Err(error) if error.is::<Unreachable>() => "the coordinator is away".to_owned(),
                Err(error) => return Err(error),
            };
            if let Some(timeout) = self.waiting.timeout.filter(|timeout| self.began.elapsed() >= *timeout) {
                let timeout = humantime::format_duration(timeout);
                bail!("not done after {timeout}\ncause: {reason}\nnext:  it goes on; `muster nodes` follows it");
            }
            if reason != self.said.0 && self.said.1.elapsed() >= Duration::from_secs(2) {
                remark(format!("waiting: {reason}"));
                self.said = (reason, Instant::now());
            }
            sleep(POLL.max(self.began.elapsed() / 20).min(Duration::from_millis(500))).await;
        }
    }
}

pub async fn drain(client: &Client, node: OneNode, json: bool) -> Result<()> {
    let Subject { id } = client.post(&["nodes", &node.name, "drain"], &()).await?;
    let Some(view) = Watch::new(client, &node.waiting).until(&id, |view| &view.draining).await? else {
        bail!("{} was removed meanwhile", node.name)
    };
    json.then(|| output::json(&view)).transpose()?;
    view.drain_notes.iter().for_each(|note| remark(format!("note: {note}")));
    let name = &view.name;
    match (&view.drained_for, &view.draining) {
        (None, _) => bail!("{name} was undrained meanwhile"),
        _ if !view.drain_failures.is_empty() => {
            let causes: String = view.drain_failures.iter().map(|cause| format!("\ncause: {cause}")).collect();
            bail!("{name} still gets traffic{causes}\nnext:  the rest is drained until `muster node undrain {name}`")
        }
        (_, Some(_)) => remark(format!("{name} is being drained.")),
        (_, None) => remark(format!("{name} is drained; `muster node undrain {name}` brings it back.")),
    }
    Ok(())
}

pub async fn undrain(client: &Client, node: OneNode, json: bool) -> Result<()> {
    let Subject { id } = client.post(&["nodes", &node.name, "undrain"], &()).await?;
    let Some(view) = Watch::new(client, &node.waiting).until(&id, |view| &view.draining).await? else {
        bail!("{} was removed meanwhile", node.name)
    };
    json.then(|| output::json(&view)).transpose()?;
    remark(match view.drained_for {
        Some(cause) => format!("{} stays drained until its {cause} is over.", node.name),
        None => format!("{} is not drained.", node.name),
    });
    Ok(())
}

pub async fn replace(client: &Client, Replace { node, allow_destroy, cancel }: Replace, json: bool) -> Result<()> {
    let action = if cancel { "cancel-replace" } else { "replace" };
    let Subject { id } = client
        .send(client.request(Method::POST, &["nodes", &node.name, action])?.query(&[("allow_destroy", allow_destroy)]))
        .await?;
    let view = Watch::new(client, &node.waiting).until(&id, |view| &view.replacing).await?;
    view.as_ref().filter(|_| json).map(output::json).transpose()?;
    match view {
        None => {
            let outcome = json!({ "id": id, "name": node.name, "replaced": true });
            output::done(json, outcome, format!("{} is replaced.", node.name))?
        }
        Some(UpkeepView { name, replacement_failure: Some(why), .. }) => {
            bail!(
                "{name} has no successor\ncause: {why}\nnext:  it stays in service; mend the cause and apply, or call it off with --cancel"
            )
        }
        Some(view) if view.replacing.is_some() => remark(format!("{} is being replaced.", view.name)),
        Some(view) if cancel => remark(format!("{} stays.", view.name)),
        Some(view) => bail!("the replacement of {} was called off", view.name),
    }
    Ok(())
}

pub async fn reboot(client: &Client, Reboot { name, pool, cancel, waiting }: Reboot, json: bool) -> Result<()> {
    let request = client.request(Method::POST, &[if cancel { "cancel-reboot" } else { "reboot" }])?;
    let nodes: Vec<Subject> = client.send(request.json(&RebootRequest { node: name, pool })).await?;
    if cancel {
        return output::done(json, json!({ "nodes": nodes, "cancelled": true }), "No further reboot will begin.");
    }
    let (mut watch, mut views) = (Watch::new(client, &waiting), Vec::new());
    for Subject { id } in &nodes {
        let Some(view) = watch.until(id, |view| &view.rebooting).await? else { continue };
        if view.reboot_failure.is_none() {
            remark(format!(
                "{} {}.",
                view.name,
                if view.rebooting.is_some() { "is to be rebooted" } else { "is back" }
            ));
        }
        views.push(view);
    }
    json.then(|| output::json(&views)).transpose()?;
    let failures =
        views.iter().filter_map(|view| Some(format!("\ncause: {}: {}", view.name, view.reboot_failure.as_ref()?)));
    match failures.collect::<String>() {
        causes if causes.is_empty() => Ok(()),
        causes => bail!("not every node was rebooted{causes}"),
    }
}
