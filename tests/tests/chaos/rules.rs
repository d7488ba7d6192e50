//! A checker for each of the nine rules, as far as it can be seen from outside on confined agents.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant, SystemTime};

use serde_json::Value;

use crate::fleet::{
    BY_HAND, BYSTANDERS, CONFIG, EXTRA, FAULTY_COMMITS, KEEPALIVED, LARGE, MOTD, ORIGINAL, PRIVATE, PRIVATE_TO,
    is_whole,
};
use crate::look::{Look, Sight};
use crate::{NODES, PEERS, name};

pub const KNOWN: [&str; 8] = [CONFIG, LARGE, MOTD, EXTRA, PRIVATE, KEEPALIVED, BYSTANDERS[0], BYSTANDERS[1]];
/// What Muster writes for hostnames and VIPs.
const ALSO_MANAGED: [&str; 4] = ["/etc/hostname", "/etc/hosts", "/etc/keepalived/", "/etc/systemd/system/keepalived"];
/// How long a node that is able to may take to put a file right. It waits up to a minute when it is being fought.
pub const TO_MEND: Duration = muster_tests::PATIENCE;
/// Less than the coordinator gives nodes to call after its start.
const START_GRACE: Duration = Duration::from_secs(20);
/// A launcher gives a binary up after this many ends at the earliest.
const KILLS_TO_GIVE_UP: usize = 4;

type Verdict = Result<(), String>;
pub type Checker = fn(&mut Memory, &Look) -> Verdict;

pub const RULES: [(&str, Checker); 9] = [
    ("1, unknown is not absent", unknown_is_not_absent),
    ("2, a node needs no coordinator", a_node_needs_no_coordinator),
    ("3, every change is a trial", every_change_is_a_trial),
    ("4, Muster touches only what it owns", only_what_it_owns),
    ("5, a node gets only what is its own", a_node_gets_only_its_own),
    ("6, one peer of a VIP at a time", one_peer_at_a_time),
    ("7, power may fail between any two lines", power_may_fail),
    ("8, the way to upgrade stays open", the_way_to_upgrade_stays_open),
    ("9, work follows change", work_follows_change),
];

/// What the run has done, and what earlier looks have shown.
#[derive(Clone, Default)]
pub struct Memory {
    /// Of the converged fleet, before any fault.
    pub first: Option<Look>,
    /// When the coordinator was last started, and the nodes that cannot have reached it since.
    pub unheard: Option<(Instant, BTreeSet<usize>)>,
    /// Files that were changed or deleted by hand, and have not been seen whole since.
    pub by_hand: BTreeSet<(usize, &'static str)>,
    pub acknowledged_revision: u64,
    /// The revisions that no node can take.
    pub bad_revisions: BTreeSet<u64>,
    /// Since when each file has been wrong on a node that could have put it right.
    pub wrong_since: BTreeMap<(usize, &'static str), Instant>,
    pub generations: BTreeMap<usize, (u64, u64)>,
    /// The text of each record when it was last found sound.
    sound: BTreeMap<(usize, String), String>,
    /// When the coordinator was last started, as it prints times. The one before it ended in an earlier second.
    pub started_at: String,
    /// How often the run has killed each node's agent, alone or with its launcher.
    pub kills: [usize; NODES],
    /// How often the checkers had something to bite on.
    pub tally: BTreeMap<&'static str, usize>,
}

macro_rules! ensure {
    ($condition:expr, $($why:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            return Err(format!($($why)*));
        }
    };
}

impl Memory {
    pub fn note_start(&mut self) {
        self.unheard = Some((Instant::now(), (0..NODES).collect()));
        self.started_at = humantime::format_rfc3339_seconds(SystemTime::now()).to_string().replace('T', " ");
        self.started_at.pop();
    }

    fn count(&mut self, what: &'static str, does: bool) {
        *self.tally.entry(what).or_default() += usize::from(does);
    }

    fn is_overdue(&mut self, what: (usize, &'static str), is_wrong: bool, look: &Look) -> bool {
        if is_wrong && look.machines[what.0].is_able {
            return look.at.duration_since(*self.wrong_since.entry(what).or_insert(look.at)) > TO_MEND;
        }
        self.wrong_since.remove(&what);
        false
    }
}

fn machines(look: &Look) -> impl Iterator<Item = (usize, String, &Sight)> {
    look.machines.iter().enumerate().map(|(node, sight)| (node, name(node), sight))
}

fn file<'a>(sight: &'a Sight, path: &str) -> Option<&'a str> {
    sight.files.get(path).map(String::as_str)
}

fn unknown_is_not_absent(memory: &mut Memory, look: &Look) -> Verdict {
    let Some(told) = &look.told else { return Ok(()) };
    let ids = |nodes: &[muster_tests::Node]| Vec::from_iter(nodes.iter().map(|it| format!("{} {}", it.name, it.id)));
    let first = memory.first.as_ref().and_then(|first| first.told.as_ref()).unwrap();
    ensure!(ids(&told.nodes) == ids(&first.nodes), "the nodes are now {:?}", ids(&told.nodes));
    for node in &told.nodes {
        ensure!(node.online || !(node.healthy || node.converged), "a silent node passes for well: {}", node.json);
    }
    let Some((started, unheard)) = memory.unheard.clone() else { return Ok(()) };
    for index in unheard {
        let (node, state) = (&told.nodes[index], &told.nodes[index].json["state"]);
        ensure!(!node.online, "{} is online, and cannot have called since the start", node.name);
        let since = node.reason.as_deref().and_then(|reason| reason.split_once("offline since "));
        let was_offline_before = since.is_some_and(|(_, since)| since < memory.started_at.as_str());
        let is_hasty = state == "offline" && look.at < started + START_GRACE && !was_offline_before;
        ensure!(!is_hasty, "{} is offline, just after a start: {:?}", node.name, node.reason);
        memory.count("looks at a node that was out of touch since the coordinator's start", true);
    }
    Ok(())
}

fn a_node_needs_no_coordinator(memory: &mut Memory, look: &Look) -> Verdict {
    for (node, name, sight) in machines(look) {
        ensure!(file(sight, PRIVATE).is_some(), "{name} has lost {PRIVATE}");
        let has_vip = file(sight, KEEPALIVED).is_some_and(|config| config.contains("10.78.0.200"));
        ensure!(node >= PEERS || has_vip, "{name} has lost its VIP");
        for path in [CONFIG, LARGE] {
            let is_right = file(sight, path).is_some_and(|content| is_whole(path, content));
            if is_right && memory.by_hand.remove(&(node, path)) {
                memory.count("files put back", true);
                memory.count("files put back with no coordinator in reach", !sight.is_in_touch);
            }
            let is_by_hand = memory.by_hand.contains(&(node, path));
            ensure!(is_by_hand || sight.files.contains_key(path), "{name} has lost {path}");
            ensure!(!memory.is_overdue((node, path), is_by_hand, look), "{name} does not put {path} back");
        }
    }
    Ok(())
}

fn every_change_is_a_trial(memory: &mut Memory, look: &Look) -> Verdict {
    for (node, name, sight) in machines(look) {
        let config = file(sight, CONFIG).unwrap_or_default();
        ensure!(!config.contains("Invalid"), "{name} has {config:?}, which its validator rejects");
        let is_overdue = memory.is_overdue((node, "poison"), config.contains("Poison"), look);
        ensure!(!is_overdue, "{name} keeps {config:?}, whose trigger fails");
    }
    let Some(rollout) = look.told.as_ref().map(|told| &told.rollout) else { return Ok(()) };
    if memory.bad_revisions.contains(&rollout["revision"].as_u64().unwrap()) {
        ensure!(rollout["state"] != "done" || rollout["untried"] == true, "a bad revision has gone out: {rollout}");
        memory.count("looks at a bad revision that was halted", rollout["state"] == "halted");
    }
    Ok(())
}

fn only_what_it_owns(_: &mut Memory, look: &Look) -> Verdict {
    for (_, name, sight) in machines(look) {
        for path in BYSTANDERS {
            ensure!(file(sight, path) == Some(ORIGINAL), "{path} on {name} is {:?}", file(sight, path));
        }
        let motd = file(sight, MOTD);
        ensure!(motd.is_some_and(|motd| motd == ORIGINAL || is_whole(MOTD, motd)), "{MOTD} on {name} is {motd:?}");
        for path in sight.files.keys() {
            let is_draft = path.contains("/.muster-") && path.ends_with('~');
            let is_known = KNOWN.contains(&path.as_str()) || ALSO_MANAGED.iter().any(|known| path.starts_with(known));
            ensure!(is_known || is_draft, "{name} has a stray {path}");
        }
    }
    Ok(())
}

fn a_node_gets_only_its_own(_: &mut Memory, look: &Look) -> Verdict {
    for (_, name, sight) in machines(look) {
        let small = sight.files.get(PRIVATE).into_iter().chain(&sight.small_blobs);
        for owner in small.filter_map(|text| text.strip_prefix(PRIVATE_TO)) {
            // A blob that is being written may be cut short.
            ensure!(name.starts_with(owner), "{name} has what is private to {owner}");
        }
    }
    Ok(())
}

/// No keepalived runs under `--root`, so there is no holder: only the turns can be seen.
fn one_peer_at_a_time(memory: &mut Memory, look: &Look) -> Verdict {
    let Some(in_flight) = look.told.as_ref().and_then(|told| told.rollout["in_flight"].as_array()) else {
        return Ok(());
    };
    let peers = (0..PEERS).filter(|peer| in_flight.contains(&name(*peer).into())).count();
    memory.count("looks at a wave with a peer in it", peers > 0);
    ensure!(peers <= 1, "one wave has {in_flight:?}");
    Ok(())
}

fn power_may_fail(memory: &mut Memory, look: &Look) -> Verdict {
    for (node, name, sight) in machines(look) {
        ensure!(!sight.has_died, "the launcher of {name} has ended by itself");
        for path in [CONFIG, LARGE, EXTRA] {
            let Some(content) = file(sight, path) else { continue };
            let is_by_hand = memory.by_hand.contains(&(node, path)) && BY_HAND.starts_with(content);
            ensure!(is_by_hand || is_whole(path, content), "{path} on {name} is torn: {content:.80}");
        }
        for (record, text) in &sight.records {
            let key = (node, record.clone());
            if memory.sound.get(&key) == Some(text) {
                continue;
            }
            let json: Value = serde_json::from_str(text).map_err(|error| format!("{record} on {name}: {error}"))?;
            if record == "/desired.json" {
                let number = |part: &str| json["header"]["generation"][part].as_u64().unwrap();
                let generation = (number("epoch"), number("counter"));
                let before = memory.generations.insert(node, generation).unwrap_or_default();
                ensure!(generation >= before, "{name} has gone from generation {before:?} to {generation:?}");
                memory.count("desired states stored", generation > before);
            }
            memory.sound.insert(key, text.clone());
        }
    }
    let latest = look.told.as_ref().map_or(u64::MAX, |told| told.rollout["revision"].as_u64().unwrap());
    ensure!(latest >= memory.acknowledged_revision, "revision {} is lost", memory.acknowledged_revision);
    Ok(())
}

fn the_way_to_upgrade_stays_open(memory: &mut Memory, look: &Look) -> Verdict {
    for (node, name, sight) in machines(look) {
        if let Some(Ok(slots)) = sight.records.get("/slots.json").map(|text| text.parse::<Value>()) {
            for slot in slots["kept"].as_array().unwrap() {
                let label: Value = slot["label"].as_str().unwrap().parse().unwrap();
                let commit = label["commit"].as_str().unwrap();
                ensure!(!FAULTY_COMMITS.contains(&commit), "{name} has kept the faulty agent {commit}");
                memory.count("looks at a good agent that a node had kept", true);
            }
        }
        let Some(Ok(history)) = sight.records.get("/upgrade.json").map(|text| text.parse::<Value>()) else { continue };
        let (Some(commit), Some(cause)) = (history["failed"]["commit"].as_str(), history["failed"]["cause"].as_str())
        else {
            continue;
        };
        // A launcher cannot tell being killed again and again from crashing.
        let was_killed =
            memory.kills[node] >= KILLS_TO_GIVE_UP && (cause.contains("SIGKILL") || cause.contains("went down"));
        ensure!(FAULTY_COMMITS.contains(&commit) || was_killed, "{name} has given up the good agent {commit}: {cause}");
        memory.count("looks at a node that had rolled a faulty agent back", FAULTY_COMMITS.contains(&commit));
    }
    let Some(told) = &look.told else { return Ok(()) };
    let commits: BTreeSet<_> = told.nodes.iter().filter(|node| node.online).map(|node| &node.commit).collect();
    memory.count("looks at nodes that report from different commits", commits.len() > 1);
    Ok(())
}

fn work_follows_change(memory: &mut Memory, look: &Look) -> Verdict {
    for (node, name, sight) in machines(look) {
        let first = &memory.first.as_ref().unwrap().machines[node];
        ensure!(sight.private_stamp == first.private_stamp, "{name} has written {PRIVATE}, which no revision changes");
    }
    Ok(())
}
