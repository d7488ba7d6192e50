//! What `status`, `nodes` and `plan` say while the records may be older than the fleet.

use muster_shared::text;

use crate::plan::change;
use crate::plan::render::Rendered;
use crate::plan::standing::Stage;
use crate::world::{Doubt, Node, Withheld, World};

pub const WRONG_DIRECTORY: &str = "if this coordinator was started on the wrong state directory, or an empty one, \
    stop it, and give it the right one or `muster restore` a backup";

/// How a withheld node stands, unless the usual account says it.
pub fn standing(world: &World, node: &Node) -> Option<(Stage, String)> {
    let (withheld, name) = (world.withheld.get(&node.id)?, &node.name);
    let former_name = world.recovery.former_names.get(&node.id).map_or(String::new(), |former| {
        format!("; it was called {former}, and gets that name back if you first `muster node remove {former}`")
    });
    if world.is_undecided(node) {
        let reason =
            format!("joined after the backup, and keeps what it has; `muster node approve {name}` takes it back");
        return Some((Stage::Unapproved, reason + &former_name));
    }
    let Some(holding) = withheld.holding else {
        let reason = format!(
            "not heard from since the restore; if it was removed since the backup, `muster node remove {name}`"
        );
        let trouble = node.claim.as_ref().and_then(|claim| world.seen.visits.get(&claim.access.machine())?.trouble());
        let over_ssh = trouble.map_or(String::new(), |why| format!("; over SSH: {why}"));
        return node.absence.as_ref().map(|_| (Stage::Offline, reason + &over_ssh));
    };
    if !node.is_managed() || world.is_taken_on(withheld) || !world.seen.presence.contains_key(&node.id) {
        return None;
    }
    let what = match (withheld.doubt, holding.revision) {
        (Some(Doubt::NewKey), _) => "has another key than in the backup".to_owned(),
        (Some(Doubt::Late), _) => "was away during the restore, and may have been removed since the backup".to_owned(),
        (_, Some(revision)) => format!("is ahead of the backup, with a state of revision {revision}"),
        (_, None) => "has another state than the backup says".to_owned(),
    };
    Some((
        Stage::Ahead,
        format!("{what}, and keeps what it has; `muster plan` shows what an apply does to it{former_name}"),
    ))
}

/// What a plan says of a withheld node that would get `new`, by subject, and whether it has that already.
pub fn plan_notes(
    world: &World,
    node: &Node,
    old: &Rendered,
    new: &Rendered,
) -> Option<(Vec<(&'static str, String)>, bool)> {
    let holding = world.withheld.get(&node.id)?.holding?;
    if holding.digest == Some(new.digest()) {
        return Some((vec![("ahead", "it has exactly this already, and is not touched".to_owned())], true));
    }
    let mut notes = vec![(
        "ahead",
        "what it has now is replaced by this, in waves, and what this lacks is removed; \
         any diffs here are from the backup, not from what it has"
            .to_owned(),
    )];
    if let Some((build, wanted)) = node.build.as_ref().zip(new.agent.as_ref())
        && wanted.binary.is_some()
        && !change::upgrades(old, new, build)
        && !wanted.is_met_by(&build.commit, build.binary)
    {
        notes.push(("agent", format!("{} -> {}", build.commit.short(), wanted.commit.short())));
    }
    Some((notes, false))
}

fn named(world: &World, chosen: impl Fn(&Node, &Withheld) -> bool) -> Option<String> {
    let nodes =
        world.withheld.iter().filter_map(|(id, withheld)| world.nodes.get(id).filter(|node| chosen(node, withheld)));
    let mut names: Vec<_> = nodes.map(|node| node.name.as_str()).collect();
    names.sort_unstable();
    (!names.is_empty()).then(|| text::some_of(&names))
}

pub fn warnings(world: &World) -> Vec<String> {
    let restored = world.recovery.standstill.as_ref().map(|cause| {
        format!(
            "{cause}, and this apply lets it act again. Secrets are as they were then, and nodes that were removed \
             since are members again: check `muster secret list` and `muster nodes` first"
        )
    });
    let undecided = named(world, |node, _| world.is_undecided(node)).map(|names| {
        format!("{names} joined after the backup; without `muster node approve`, other nodes lose them as backends and peers")
    });
    let unheard = named(world, |node, withheld| node.key.is_some() && withheld.holding.is_none())
        .map(|names| format!("{names} have not called since the restore, and are left as they are"));
    let doubted = named(world, |_, withheld| {
        matches!(withheld.doubt, Some(Doubt::Late | Doubt::NewKey)) && !world.is_taken_on(withheld)
    })
    .map(|names| {
        format!("{names} may have been removed or reinstalled since the backup, and this gives them their secrets")
    });
    [restored, undecided, unheard, doubted].into_iter().flatten().chain(mistaken_start(world)).collect()
}

/// For `muster status` and `muster doctor`.
pub fn problems(world: &World) -> Vec<String> {
    let still = world.recovery.standstill.as_ref().map(|cause| {
        format!(
            "{cause}, and begins nothing by itself until the next `muster apply`; `muster plan` shows what that does"
        )
    });
    still.into_iter().chain(mistaken_start(world)).collect()
}

/// What suggests that the fleet exists already, and that this coordinator has lost it.
pub fn mistaken_start(world: &World) -> Option<String> {
    let omens = Some(&world.seen.omens).filter(|_| world.is_newborn())?;
    let sign = match (&omens.namesake_fleet_on, Vec::from_iter(&omens.distrusted_by)) {
        (Some(machine), _) => format!("{machine} belongs to another fleet of this very name, so no machine is claimed"),
        (None, callers) if callers.is_empty() => return None,
        (None, callers) => format!("agents that trust another CA are calling from {}", text::some_of(&callers)),
    };
    Some(format!("this coordinator has no nodes, and {sign}; {WRONG_DIRECTORY}"))
}
