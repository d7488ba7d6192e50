//! `muster rollout`, `history`, `freeze` and `thaw`.

use anyhow::Result;
use clap::Subcommand;
use muster_shared::text;
use serde_json::json;

use super::client::Client;
use super::output::{ago, counted, done, fields, moment, say, show, table};
use crate::api::views::RolloutView;

#[derive(Subcommand)]
pub enum RolloutCommand {
    /// Show where it stands, and what it waits for
    Status,
    /// Begin no further wave
    Pause,
    /// Let a paused rollout go on, or try a halted or aborted one again
    Resume,
    /// Stop it, and take the nodes that it has reached back
    Abort,
}

pub async fn run(client: &Client, command: RolloutCommand, json: bool) -> Result<()> {
    match command {
        RolloutCommand::Status => {}
        RolloutCommand::Pause => client.post(&["rollout", "pause"], &()).await?,
        RolloutCommand::Resume => client.post(&["rollout", "resume"], &()).await?,
        RolloutCommand::Abort => client.post(&["rollout", "abort"], &()).await?,
    }
    show(json, &client.get::<Option<_>>(&["rollout"]).await?, |rollout| print(rollout.as_ref()))
}

pub async fn history(client: &Client, json: bool) -> Result<()> {
    show(json, &client.get::<Vec<_>>(&["revisions"]).await?, |history| print_history(history))
}

pub async fn freeze(client: &Client, json: bool) -> Result<()> {
    client.post::<()>(&["freeze"], &()).await?;
    done(json, json!({ "frozen": true }), "The fleet is frozen; `muster thaw` lets it go on.")
}

pub async fn thaw(client: &Client, json: bool) -> Result<()> {
    client.post::<()>(&["thaw"], &()).await?;
    done(json, json!({ "frozen": false }), "The fleet is not frozen.")
}

pub fn outcome(rollout: &RolloutView) -> String {
    rollout.reason.as_ref().map_or(rollout.state.to_string(), |message| format!("{} ({message})", rollout.state))
}

fn print(rollout: Option<&RolloutView>) {
    let Some(rollout) = rollout else { return say("No fleet has been applied.") };
    fields([
        ("Revision", Some(format!("{}, {} by {}", rollout.revision, ago(rollout.created_at), rollout.author))),
        ("Summary", Some(rollout.summary.clone())),
        ("State", Some(outcome(rollout))),
        ("Waves begun", Some(rollout.waves.to_string())),
        ("Nodes on it", Some(rollout.nodes.to_string())),
        ("In flight", Some(text::some_of(&rollout.in_flight)).filter(|nodes| !nodes.is_empty())),
        ("To take back", Some(counted(rollout.returning, "node")).filter(|_| rollout.returning > 0)),
        ("Not recovered", Some(text::some_of(&rollout.unrecovered)).filter(|nodes| !nodes.is_empty())),
        ("Waiting for", rollout.waiting_for.clone()),
    ]);
}

fn print_history(history: &[RolloutView]) {
    let row = |r: &RolloutView| {
        let summary = r.reason.as_ref().map_or(r.summary.clone(), |message| format!("{} ({message})", r.summary));
        [
            r.revision.to_string(),
            moment(r.created_at),
            r.author.clone(),
            r.state.to_string(),
            r.agent_commit.short(),
            r.nodes.to_string(),
            summary,
        ]
    };
    table("", ["REVISION", "CREATED", "BY", "OUTCOME", "AGENT", "NODES NOW", "SUMMARY"], history.iter().map(row));
}
