//! `muster plan`, `apply` and `rollback`.

use std::io::{self, IsTerminal, Write};
use std::path::Path;

use anyhow::{Result, bail};
use muster_shared::durable::Stored;
use muster_shared::text::some_of;
use serde_json::json;

use super::arguments::{Manner, Patience};
use super::client::Client;
use super::output::{self, Colour, remark, say, say_in};
use super::saved_plan::{self, SavedPlan};
use super::{Usage, fleet_file, progress};
use crate::api::plans::ApplyRequest;
use crate::api::views::RolloutView;
use crate::engine::{Applied, Proposal};
use crate::plan::preview::{Action, Plan};

/// Reads a fleet file, and gives the coordinator all that it names. Also gives the revision that was the latest before.
async fn propose(state_dir: Option<&Path>, path: &Path) -> Result<(Client, Proposal, u64)> {
    let bundle = fleet_file::load(path)?;
    let client = Client::new(state_dir)?;
    let base_revision = latest_revision(&client).await?;
    let fleet = client.upload(bundle).await?;
    Ok((client, Proposal::Fleet(Box::new(fleet)), base_revision))
}

async fn latest_revision(client: &Client) -> Result<u64> {
    Ok(client.get::<Option<RolloutView>>(&["rollout"]).await?.map_or(0, |rollout| rollout.revision))
}

/// Says whether there are changes.
pub async fn plan(state_dir: Option<&Path>, path: &Path, out: Option<&Path>, as_json: bool) -> Result<bool> {
    out.map_or(Ok(()), |out| saved_plan::check_place(out, path))?;
    let (client, proposal, base_revision) = propose(state_dir, path).await?;
    let plan: Plan = client.post(&["plan"], &proposal).await?;
    output::show(as_json, &plan, print_plan)?;
    let changes = !plan.changes.is_empty();
    if let Some(out) = out {
        SavedPlan { proposal, base_revision, plan }.save(out)?;
    }
    Ok(changes)
}

pub async fn apply_file(state_dir: Option<&Path>, path: &Path, manner: &Manner, as_json: bool) -> Result<()> {
    let (client, proposal, base_revision) = propose(state_dir, path).await?;
    apply(&client, proposal, base_revision, None, manner, as_json).await
}

pub async fn apply_saved(client: &Client, path: &Path, manner: &Manner, as_json: bool) -> Result<()> {
    let SavedPlan { proposal, base_revision, plan } = SavedPlan::read(path)?;
    apply(client, proposal, base_revision, Some(plan), manner, as_json).await
}

pub async fn rollback(client: &Client, revision: Option<u64>, manner: &Manner, as_json: bool) -> Result<()> {
    apply(client, Proposal::Rollback(revision), latest_revision(client).await?, None, manner, as_json).await
}

async fn apply(
    client: &Client,
    proposal: Proposal,
    base_revision: u64,
    mut agreed: Option<Plan>,
    manner: &Manner,
    as_json: bool,
) -> Result<()> {
    if !manner.yes {
        if as_json || !io::stdin().is_terminal() {
            bail!(Usage("there is no terminal to ask on, so nothing was applied\nnext:  add --yes".into()));
        }
        let present: Plan = client.post(&["plan"], &proposal).await?;
        // A saved plan that has gone stale is refused below, with no question.
        if agreed.as_ref().is_none_or(|saved| saved.fingerprint == present.fingerprint) {
            print_plan(&present);
            if !present.changes.is_empty() && !confirm()? {
                bail!("nothing was applied");
            }
            agreed = Some(present);
        }
    }
    let fingerprint = agreed.map(|plan| plan.fingerprint);
    let request = ApplyRequest {
        proposal,
        fingerprint,
        base_revision: Some(base_revision),
        at_once: manner.at_once,
        allow_destroy: manner.allow_destroy,
    };
    let Applied { plan, revision } = client.post(&["apply"], &request).await?;
    if manner.yes && !as_json {
        print_plan(&plan);
    }
    if manner.wait == Patience::None {
        let accepted = json!({ "revision": revision, "plan": plan, "progress": null, "error": null });
        return output::show(as_json, &accepted, |_| {
            say(format!("Revision {revision} is accepted; `muster rollout status` follows it."))
        });
    }
    let outcome = progress::wait(client, revision, manner, as_json).await?;
    if as_json {
        output::json(
            &json!({ "revision": revision, "plan": plan, "progress": outcome.progress, "error": outcome.failure }),
        )?;
    } else {
        outcome.print();
    }
    outcome.failure.map_or(Ok(()), |failure| bail!(failure))
}

fn confirm() -> Result<bool> {
    write!(io::stderr(), "\nApply this? [y/N] ")?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    Ok(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"))
}

fn print_plan(plan: &Plan) {
    for change in &plan.changes {
        let (mark, colour) = match change.action {
            Action::Add => ('+', Colour::Green),
            Action::Change => ('~', Colour::Yellow),
            Action::Remove => ('-', Colour::Red),
            Action::Hold => ('!', Colour::Red),
        };
        let nodes = if change.nodes.is_empty() { String::new() } else { format!("  on {}", some_of(&change.nodes)) };
        let warning = if change.destroys { "  (cannot be undone; needs --allow-destroy)" } else { "" };
        say_in(Some(colour), format!("{mark} {}{nodes}{warning}", change.subject));
        change.details.iter().for_each(|detail| say(format!("    {detail}")));
        change.diff.iter().for_each(|diff| output::diff(diff, "    "));
    }
    plan.warnings.iter().for_each(|warning| remark(format!("warning: {warning}")));
    let count = |action| plan.changes.iter().filter(|change| change.action == action).count();
    let held = match count(Action::Hold) {
        0 => String::new(),
        held => format!(", {held} held back"),
    };
    match (count(Action::Add), count(Action::Change), count(Action::Remove)) {
        _ if plan.changes.is_empty() => say(format!("No changes to fleet {}.", plan.fleet)),
        (add, change, remove) => {
            say(format!("\nPlan for fleet {}: {add} to add, {change} to change, {remove} to remove{held}.", plan.fleet))
        }
    }
}
