//! Waits for a revision, and says what came of it.

use std::time::Duration;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use muster_shared::text;
use reqwest::Method;
use tokio::time::{Instant, sleep, timeout_at};

use super::arguments::{Manner, Patience};
use super::client::{Client, Unreachable};
use super::nodes::trouble;
use super::output::{counted, is_screen, remark, say, table};
use crate::api::views::{NodeView, Progress};
use crate::plan::standing::Stage;
use crate::world::RolloutState;

pub struct Outcome {
    pub progress: Progress,
    /// `None` only if all went well.
    pub failure: Option<String>,
    took: Duration,
}

pub async fn wait(client: &Client, revision: u64, manner: &Manner, quiet: bool) -> Result<Outcome> {
    let started = Instant::now();
    let deadline = started + manner.timeout.min(Duration::from_secs(365 * 86_400));
    let ask = async |after: Option<u64>, all: bool| -> Result<Progress> {
        let request = client.request(Method::GET, &["revisions", &revision.to_string(), "progress"])?;
        client.send(request.query(&[("after", after)]).query(&[("all", all)])).await
    };
    let mut display = Display::new(quiet);
    // Only the answer that ends the wait needs to name every node that has trouble.
    let (mut version, mut all) = (None, false);
    let progress = loop {
        match timeout_at(deadline, ask(version, all)).await {
            Err(_) => break tokio::time::timeout(Duration::from_secs(10), ask(None, true)).await??,
            Ok(Ok(progress)) => match waiting_for(&progress, manner.wait) {
                Some(reason) => {
                    display.show(&progress, &reason);
                    (version, all) = (Some(progress.version), false);
                }
                None if all || progress.attention.is_empty() => break progress,
                None => (version, all) = (None, true),
            },
            // The rollout survives a restart of the coordinator, and so does this wait.
            Ok(Err(error)) if error.is::<Unreachable>() && Instant::now() < deadline => {
                display.say("the coordinator is away; waiting for it");
                version = None;
                sleep(Duration::from_millis(250)).await;
            }
            Ok(Err(error)) => return Err(error),
        }
    };
    display.bar.finish_and_clear();
    Ok(Outcome { failure: failure(&progress, manner), progress, took: started.elapsed() })
}

/// Why it is too early for a verdict.
fn waiting_for(progress: &Progress, patience: Patience) -> Option<String> {
    let rollout = &progress.rollout;
    let first = |stages: &[Stage]| {
        let node = progress.attention.iter().find(|node| stages.contains(&node.state))?;
        Some(format!("{}: {}", node.name, node.reason.as_deref().unwrap_or_default()))
    };
    let moving = !rollout.in_flight.is_empty();
    match rollout.state {
        RolloutState::Superseded => None,
        RolloutState::Halted | RolloutState::Aborted => {
            moving.then(|| format!("taking nodes back: {}", rollout.waiting_for.as_deref().unwrap_or_default()))
        }
        RolloutState::Running | RolloutState::Paused => rollout.waiting_for.clone().or(Some("rolling out".to_owned())),
        RolloutState::Done => {
            let catching_up =
                rollout.waiting_for.clone().filter(|_| moving || progress.states.contains_key(&Stage::Queued));
            let absent =
                || first(&[Stage::Offline, Stage::Unapproved, Stage::Paused]).filter(|_| patience == Patience::All);
            let machines = progress.machine_work.first().cloned();
            first(&[Stage::Working])
                .or(machines)
                .or(catching_up)
                .or_else(|| first(&[Stage::Queued, Stage::Unknown]))
                .or_else(absent)
        }
    }
}

fn failure(progress: &Progress, manner: &Manner) -> Option<String> {
    let (rollout, revision) = (&progress.rollout, progress.rollout.revision);
    let message = rollout.reason.as_deref().unwrap_or_default();
    if rollout.state.was_stopped() {
        let state = match rollout.returning + rollout.in_flight.len() {
            _ if !rollout.unrecovered.is_empty() => {
                format!("taking it back failed on {}", text::some_of(&rollout.unrecovered))
            }
            0 => "the nodes that it reached are back on the previous revision".to_owned(),
            _ => "some nodes are still to be taken back, which `muster rollout status` follows".to_owned(),
        };
        return Some(format!(
            "revision {revision} was {}\ncause: {message}\nnext:  {state}; mend the cause and apply again",
            rollout.state
        ));
    }
    if rollout.state == RolloutState::Superseded {
        return Some(format!("revision {revision} was {message} before it had gone out"));
    }
    if let Some(reason) = waiting_for(progress, manner.wait) {
        let timeout = humantime::format_duration(manner.timeout);
        return Some(format!(
            "revision {revision} is not done after {timeout}\ncause: {reason}\nnext:  it goes on; `muster status` follows it"
        ));
    }
    let stuck =
        progress.attention.iter().filter(|node| matches!(node.state, Stage::Failed | Stage::Paused | Stage::Ahead));
    let causes = stuck.map(|node| format!("{}: {}", node.name, node.reason.as_deref().unwrap_or_default()));
    let causes: Vec<_> =
        progress.machine_failures.iter().cloned().chain(causes).map(|cause| format!("\ncause: {cause}")).collect();
    (!causes.is_empty()).then(|| format!("revision {revision} has not converged everywhere{}", causes.concat()))
}

impl Outcome {
    pub fn print(&self) {
        let Progress { rollout, nodes, attention, .. } = &self.progress;
        // The error names the others.
        let is_remarkable =
            |node: &&NodeView| !matches!(node.state, Stage::Failed | Stage::Paused) || rollout.state.is_open();
        table(
            "  ",
            ["", ""],
            attention.iter().filter(is_remarkable).map(|node| [node.name.to_string(), trouble(node)]),
        );
        if self.failure.is_none() {
            let (converged, all) = (nodes.converged, counted(nodes.total, "node"));
            say(format!(
                "Revision {} is done in {:.1} s: {converged} of {all} converged.",
                rollout.revision,
                self.took.as_secs_f32()
            ));
        }
        if rollout.untried {
            say("No node that it changes was there to try it. They take it in waves when they are back.");
        }
        if attention.iter().any(|node| node.state == Stage::Differs) {
            say("`muster node show NAME` gives the diffs of a node that only reports.");
        }
    }
}

/// A bar on a terminal. In a log, a line every few seconds at most.
struct Display {
    bar: ProgressBar,
    logs: bool,
    last: (String, Instant),
}

impl Display {
    fn new(quiet: bool) -> Self {
        let on_terminal = is_screen(std::io::stderr());
        let bar = if on_terminal && !quiet { ProgressBar::no_length() } else { ProgressBar::hidden() };
        if let Ok(style) = ProgressStyle::with_template("[{bar:24}] {pos}/{len} {elapsed}  {wide_msg}") {
            bar.set_style(style.progress_chars("=> "));
        }
        bar.enable_steady_tick(Duration::from_millis(500));
        Self { bar, logs: !on_terminal && !quiet, last: (String::new(), Instant::now()) }
    }

    fn show(&mut self, progress: &Progress, reason: &str) {
        self.bar.set_length(progress.nodes.total as u64);
        self.bar.set_position(progress.nodes.converged as u64);
        self.say(reason);
    }

    fn say(&mut self, message: &str) {
        let message = text::one_line(message);
        if self.logs && self.last.0 != message && self.last.1.elapsed() >= Duration::from_secs(2) {
            remark(format!("waiting: {message}"));
            self.last = (message.clone(), Instant::now());
        }
        self.bar.set_message(message);
    }
}
