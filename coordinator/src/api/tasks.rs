//! Routes that have nodes run a command or read their journal.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use axum::Json;
use axum::extract::{Path, Query, State};
use futures_util::{StreamExt, stream};
use muster_shared::desired::Command;
use muster_shared::names::{Hostname, Name, NodeId, Unit};
use muster_shared::report::MAX_MESSAGE;
use muster_shared::task::{self, Task, TaskResult};
use muster_shared::text::{clip, one_line, some_of};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Answer, Caller, Failure, Role, Route, Shared};
use crate::daemon::{Daemon, Unavailable};
use crate::engine::{Engine, Refusal};
use crate::fleet::Selector;
use crate::world::{EventKind, Node, World};

pub const MAX_PARALLEL: u16 = 1000;
const MAX_COMMAND: usize = 64 << 10;
/// Of all different answers together. Past it, only how each node's command ended is kept.
const MAX_KEPT: usize = 32 << 20;

pub(super) fn routes() -> Vec<Route> {
    vec![
        Route::post("/v1/exec", Role::Admin, "exec", "Runs a command on nodes, as root", exec),
        // A journal holds whatever any program on the node has logged.
        Route::get("/v1/nodes/{name}/logs", Role::Admin, "get_node_logs", "Gives the end of a node's journal", logs),
    ]
}

/// A node that matches any part is chosen.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(rename = "NodeChoice")]
pub struct Choice {
    pub all: bool,
    pub pools: Vec<Name>,
    pub tags: Vec<Name>,
    /// Names or IDs.
    pub nodes: Vec<String>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ExecRequest {
    #[serde(rename = "on")]
    pub choice: Choice,
    pub command: Command,
    /// After this, the command is killed on a node.
    pub timeout_seconds: f64,
    /// How many nodes run it at a time.
    pub parallel: u16,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct LogsRequest {
    /// Give only what this systemd unit has logged.
    pub unit: Option<Unit>,
    /// How many of the latest.
    pub lines: u32,
}

/// A node's result as text, with the known secrets masked.
#[derive(Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "TaskOutput")]
pub struct Said {
    pub exit_code: Option<i32>,
    pub failure: Option<String>,
    pub stdout: String,
    pub stderr: String,
    pub truncated: bool,
}

/// The nodes that gave one answer.
#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "ExecGroup")]
pub struct Group {
    pub nodes: BTreeSet<Hostname>,
    #[serde(flatten)]
    pub said: Said,
}

impl Said {
    pub fn is_success(&self) -> bool {
        self.exit_code == Some(0) && self.failure.is_none()
    }
}

fn check_allowed(world: &World) -> Result<(), String> {
    match world.fleet() {
        Some(fleet) if !fleet.exec => Err("this fleet allows no commands: its file says [agent] exec = false".into()),
        _ => Ok(()),
    }
}

/// A part that matches no node is taken for a mistake.
fn choose(engine: &Engine, choice: &Choice) -> Result<BTreeMap<Hostname, NodeId>, Refusal> {
    let world = &engine.world;
    let mut chosen: Vec<_> = choice.nodes.iter().map(|typed| engine.node_named(typed)).collect::<Result<_, _>>()?;
    let mut add = |what: String, matches: &dyn Fn(&Node) -> bool| {
        let before = chosen.len();
        chosen.extend(world.nodes.values().filter(|node| matches(node)));
        (chosen.len() > before)
            .then_some(())
            .ok_or_else(|| Refusal::NotFound(format!("no node {what}; nothing was run")))
    };
    for pool in &choice.pools {
        add(format!("is in pool {pool}"), &|node| node.pool == *pool)?;
    }
    for tag in &choice.tags {
        let select = Selector { tags: [tag.clone()].into(), ..Selector::default() };
        add(format!("has the tag {tag}"), &|node| world.fleet().is_some_and(|fleet| node.is_selected(fleet, &select)))?;
    }
    if choice.all {
        add("has joined".to_owned(), &|_| true)?;
    }
    Ok(chosen.into_iter().map(|node| (node.name.clone(), node.id.clone())).collect())
}

async fn exec(
    State(daemon): Shared,
    Caller { author, .. }: Caller,
    Json(request): Json<ExecRequest>,
) -> Answer<Vec<Group>> {
    let ExecRequest { choice, command, timeout_seconds, parallel } = request;
    let timeout = Duration::try_from_secs_f64(timeout_seconds).unwrap_or_default();
    let words = Vec::from_iter([&command.program].into_iter().chain(&command.arguments).map(String::as_str));
    let quote =
        |word: &&str| if word.contains(' ') || word.is_empty() { format!("'{word}'") } else { (*word).to_owned() };
    let typed = words.iter().map(quote).collect::<Vec<_>>().join(" ");
    let rules = [
        (typed.len() <= MAX_COMMAND, "a command can have 64 KiB"),
        (
            !timeout.is_zero() && timeout <= task::MAX_TIMEOUT,
            "the timeout must be more than nothing, and a day at most",
        ),
        ((1..=MAX_PARALLEL).contains(&parallel), "from 1 to 1000 nodes can run a command at once"),
        (choice.all || choice.pools.len() + choice.tags.len() + choice.nodes.len() > 0, "no nodes are named"),
    ];
    if let Some((_, rule)) = rules.into_iter().find(|(holds, _)| !holds) {
        return Err(Failure::bad_request(rule));
    }
    // The event is on disk before any node hears of the command.
    let chosen = daemon.engine.change(move |engine, now| {
        check_allowed(&engine.world).map_err(Refusal::Conflict)?;
        let chosen = choose(engine, &choice)?;
        let names = Vec::from_iter(chosen.keys());
        let only = names.first().copied().filter(|_| names.len() == 1);
        let message = format!("exec on {}: {typed}", some_of(&names));
        engine.world.record(now, EventKind::Exec, Some(&author), only, &message);
        Ok::<_, Refusal>(chosen)
    });
    let task = Task::Exec { command, timeout };
    let asked = stream::iter(chosen.await??).map(|(name, id)| {
        let (daemon, task) = (daemon.clone(), task.clone());
        async move { (name, ask(&daemon, id, task).await) }
    });
    // A caller that hangs up drops this, and the nodes whose turn has not come are left alone.
    let mut answers = asked.buffer_unordered(parallel.into());
    let (mut groups, mut kept) = (BTreeMap::<Said, BTreeSet<Hostname>>::new(), 0);
    while let Some((name, said)) = answers.next().await {
        let mut said = said?;
        if !groups.contains_key(&said) {
            kept += said.stdout.len() + said.stderr.len();
            if kept > MAX_KEPT {
                said = Said { exit_code: said.exit_code, failure: said.failure, truncated: true, ..Said::default() };
            }
        }
        groups.entry(said).or_default().insert(name);
    }
    let mut groups: Vec<_> = groups.into_iter().map(|(said, nodes)| Group { nodes, said }).collect();
    // Failures go last, where they stay on the screen.
    groups.sort_by_cached_key(|group| (!group.said.is_success(), group.nodes.first().cloned()));
    Ok(Json(groups))
}

async fn logs(State(daemon): Shared, Path(name): Path<String>, Query(request): Query<LogsRequest>) -> Answer<Said> {
    let id = daemon.engine.read(move |engine, _| engine.node_named(&name).map(|node| node.id.clone())).await??;
    Ok(Json(ask(&daemon, id, Task::Logs { unit: request.unit, lines: request.lines }).await?))
}

/// Looks at the node only when its turn has come, which may be long after the command was given.
async fn ask(daemon: &Daemon, id: NodeId, task: Task) -> Result<Said, Unavailable> {
    let (is_exec, most) = (matches!(task, Task::Exec { .. }), task.most_output());
    let session = daemon.engine.read(move |engine, _| {
        let world = &engine.world;
        if is_exec {
            check_allowed(world)?;
        }
        if is_exec && world.nodes.get(&id).is_some_and(|node| !node.approved) {
            return Err("it is waiting for approval".to_owned());
        }
        Ok(world.seen.presence.get(&id).map(|presence| presence.session))
    });
    let result = match session.await? {
        Ok(Some(session)) => daemon.tasks.run(session, task).await,
        Ok(None) => None,
        Err(why) => Some(TaskResult::failed(format!("not run: {why}"))),
    };
    let result = result.unwrap_or_else(|| TaskResult::failed("offline".to_owned()));
    let mask = daemon.engine.read(|engine, _| engine.world.seen.mask.clone()).await?;
    let truncated = result.truncated || result.stdout.len().max(result.stderr.len()) > most;
    // A cut may run through a secret. The mask knows one that ends in an ellipsis; a line without its start is dropped.
    let text = |bytes: &[u8]| {
        let text = String::from_utf8_lossy(&bytes[..bytes.len().min(most)]);
        match truncated && bytes.len() >= most {
            true if is_exec => mask.hide(&format!("{}…", text.trim_end_matches(char::REPLACEMENT_CHARACTER))),
            true => mask.hide(text.split_once('\n').map_or("", |(_, rest)| rest)),
            false => mask.hide(&text),
        }
    };
    let failure = result.failure.map(|why| one_line(&mask.hide(&clip(&why, MAX_MESSAGE))));
    Ok(Said {
        exit_code: result.exit_code,
        failure,
        stdout: text(&result.stdout),
        stderr: text(&result.stderr),
        truncated,
    })
}
