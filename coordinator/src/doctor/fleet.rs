//! What the coordinator knows of its releases, providers and nodes.

use std::collections::BTreeSet;

use muster_shared::checkup::Checkup;
use muster_shared::transport::Transport;
use muster_shared::{clock, text};

use crate::plan::standing::{self, Stage};
use crate::plan::{cloud, recovery};
use crate::providers::cloud::CloudError;
use crate::world::{Node, World};

/// What the records alone tell.
pub fn check_records(checkup: &mut Checkup, world: &World) {
    if let Some(cause) = &world.recovery.standstill {
        let next = "`muster plan` and `muster apply` your newest fleet file";
        checkup.warn("recovery", &format!("{cause}, and begins nothing by itself"), next);
    }
    let Some((goal, _)) = world.goal() else {
        let next =
            "`muster apply` a fleet file; if there was a fleet, find its state directory, or `muster restore` it";
        return checkup.warn("fleet", "none has been applied", next);
    };
    let arch_of = |node: &Node| {
        node.build.as_ref().map(|build| &build.arch).or(node.claim.as_ref().map(|claim| &claim.arch)).cloned()
    };
    let archs: BTreeSet<_> =
        world.nodes.values().filter_map(arch_of).chain(goal.agent.binaries.keys().cloned()).collect();
    let (commit, next) = (goal.agent.commit.short(), "`muster release add` registers a binary");
    if archs.is_empty() {
        checkup.warn("releases", &format!("there is no agent of commit {commit}"), next);
    }
    for arch in archs {
        let release = world.releases.values().find(|release| goal.agent.binaries.get(&arch) == Some(&release.blob));
        match release.map(|release| &release.failed) {
            Some(None) => checkup.ok("releases", &format!("agent {commit} is there for {arch}")),
            Some(Some(why)) => checkup.warn("releases", &format!("agent {commit} for {arch} has failed: {why}"), next),
            None => checkup.warn("releases", &format!("there is no agent of commit {commit} for {arch}"), next),
        }
    }
}

/// What only a running coordinator has seen.
pub fn check_running(checkup: &mut Checkup, world: &World) {
    if let Some(why) = &world.seen.store_trouble {
        checkup.fault("store", &format!("it cannot be written: {why}"), "mend that; work resumes by itself");
    }
    if let Some(why) = recovery::mistaken_start(world) {
        checkup.fault(
            "fleet",
            &why,
            "if this is meant to be a new fleet, `muster-agent uninstall` on the old one's machines",
        );
    }
    check_providers(checkup, world);
    check_nodes(checkup, world);
}

fn check_providers(checkup: &mut Checkup, world: &World) {
    for (key, account) in cloud::accounts(world) {
        let (subject, watch) = (format!("provider {}", account.name), world.seen.clouds.watches.get(&key));
        match (watch.and_then(|watch| watch.calls.error.as_ref()), watch.and_then(|watch| watch.listed_at)) {
            (Some(CloudError::Permanent(why)), _) => {
                checkup.fault(&subject, why, "`muster secret set` gives it new credentials")
            }
            (Some(error), _) => {
                checkup.warn(&subject, &error.to_string(), "see that this host can reach the cloud's API")
            }
            (None, Some(_)) => checkup.ok(&subject, &format!("{} lists its servers", account.cloud)),
            (None, None) => checkup.warn(&subject, "it has not answered yet", "look again in a moment"),
        }
    }
    for (pool, rack) in world.fleet().into_iter().flat_map(|fleet| fleet.racks()) {
        let machines = rack.machines.iter().map(|machine| machine.access.machine());
        let visits: Vec<_> = machines.filter_map(|machine| Some((world.seen.visits.get(&machine)?, machine))).collect();
        let troubles = visits.iter().filter_map(|(visit, machine)| Some(format!("{machine}: {}", visit.trouble()?)));
        let (subject, troubles) = (format!("provider {} of pool {pool}", rack.provider), troubles.collect::<Vec<_>>());
        if troubles.is_empty() {
            let count = visits.iter().filter(|(visit, _)| !visit.underway).count();
            checkup
                .ok(&subject, &format!("SSH has met no trouble on the {count} machine(s) that it has visited lately"));
        } else {
            checkup.warn(
                &subject,
                &text::some_of(&troubles),
                &format!("`muster pools {pool}` has each machine's reason"),
            );
        }
    }
}

/// Which nodes are of this sort, whether that is a fault, what they are called, and what to do about them.
type Sort<'a> = (&'a dyn Fn(&Node) -> bool, bool, &'a str, &'a str);

fn check_nodes(checkup: &mut Checkup, world: &World) {
    let presence = |node: &Node| world.seen.presence.get(&node.id);
    let is_away = |node: &Node| node.key.is_some() && presence(node).is_none();
    let stage = |node: &Node| standing::standing(world, node).stage;
    let sorts: [Sort<'_>; 7] = [
        (
            &|node| node.twin.is_some(),
            true,
            "cloned",
            "`muster node show NAME` says where the copy is, and what to run there",
        ),
        (&|node| is_away(node) && node.absence.is_some(), false, "offline", "run `muster-agent doctor` there"),
        (
            &|node| is_away(node) && node.absence.is_none(),
            false,
            "not heard from yet",
            "look again in a minute; if that lasts, run `muster-agent doctor` there",
        ),
        (
            &|node| presence(node).is_some_and(|presence| presence.transport == Transport::Tcp),
            false,
            "on TCP",
            "it works, but let UDP through from there if you can",
        ),
        (
            &|node| presence(node).is_some_and(|presence| clock::discrepancy(presence.clock_offset).is_some()),
            false,
            "with another time than the coordinator's",
            "set the clock that is wrong",
        ),
        (
            &|node| stage(node) == Stage::Ahead,
            false,
            "ahead of the backup",
            "`muster plan` shows what an apply does to them",
        ),
        (
            &|node| !node.approved,
            false,
            "waiting for approval",
            "`muster node approve NAME`, or `muster node remove NAME`",
        ),
    ];
    let before = checkup.0.len();
    for (is_of_sort, is_fault, what, next) in sorts {
        let mut names: Vec<_> = world.nodes.values().filter(|node| is_of_sort(node)).map(|node| &node.name).collect();
        names.sort();
        let message = format!("{} {what}: {}", names.len(), text::some_of(&names));
        match names.len() {
            0 => {}
            _ if is_fault => checkup.fault("nodes", &message, next),
            _ => checkup.warn("nodes", &message, next),
        }
    }
    if checkup.0.len() == before {
        checkup.ok("nodes", &format!("{} of {} are online", world.seen.presence.len(), world.nodes.len()));
    }
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;
    use muster_shared::identity::PublicKey;
    use muster_shared::names::NodeId;

    use super::*;
    use crate::backup::Records;
    use crate::world::Absence;

    #[test]
    fn a_node_that_has_not_called_since_the_start_is_not_offline() {
        let mut world = World::load(&mut Records::default()).unwrap();
        let absence = Absence { since: Timestamp::UNIX_EPOCH, why: "timed out".into() };
        for (number, name, absence) in [(1, "gone", Some(absence)), (2, "silent", None)] {
            let (id, key) = (NodeId::from_bytes([number; 6]), Some(PublicKey::from_bytes([number; 32])));
            let node = Node::new(id.clone(), name.parse().unwrap(), "web".parse().unwrap(), Timestamp::UNIX_EPOCH);
            world.nodes.insert(id, Node { key, absence, approved: true, ..node });
        }
        let mut checkup = Checkup::default();
        check_nodes(&mut checkup, &world);
        let messages = Vec::from_iter(checkup.0.iter().map(|finding| finding.message.as_str()));
        assert_eq!(messages, ["1 offline: gone", "1 not heard from yet: silent"]);
    }
}
