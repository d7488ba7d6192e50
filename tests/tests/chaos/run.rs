//! Deals the faults, looks at the fleet after each, and now and then lets it converge.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::thread::sleep;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use muster_tests::{PATIENCE, Process, holds_for, wait_for};
use nix::sys::resource::{UsageWho, getrusage};
use serde_json::Value;

use crate::faults::{Fault, Kind};
use crate::fleet::{
    BY_HAND, CONFIG, EXTRA, FAULTY_COMMITS, GOOD_COMMIT, HOLD, LARGE, MOTD, ORIGINAL, Quality, Version,
};
use crate::look::{Look, Told};
use crate::rules::{Memory, RULES};
use crate::site::{Site, Trouble, Who};
use crate::{NODES, name, sabotage};

/// From one fault to the next, unless the machine is too busy for that.
const PACE: Duration = Duration::from_millis(200);
/// After this many faults the fleet must converge.
const ROUND: usize = 250;
/// Longer than the agent's heartbeat; and for a long run, than its sweep.
const IDLE: [Duration; 2] = [Duration::from_secs(6), Duration::from_secs(65)];
/// A run in which one of these tallies is 0 has proved too little.
const IN_EVERY_RUN: [&str; 6] = [
    "desired states stored",
    "failed triggers undone with no coordinator",
    "files put back with no coordinator in reach",
    "looks at a bad revision that was halted",
    "looks at a node that was out of touch since the coordinator's start",
    "looks at a wave with a peer in it",
];
/// In a short run, the one order of each kind may be refused or superseded.
const IN_A_LONG_RUN: [&str; 2] =
    ["looks at a good agent that a node had kept", "looks at a node that had rolled a faulty agent back"];

/// An `apply` or `rollback`, which runs beside the faults and may fail because of them.
struct Order {
    process: Process,
    output: PathBuf,
    is_bad: bool,
}

struct Run {
    orders: Vec<Order>,
    site: Site,
    seed: u64,
    began: Instant,
    diary: Vec<String>,
    memory: Memory,
    version: Version,
    /// The step at which each trouble ends.
    ends: BTreeMap<(Who, Trouble), usize>,
    looks: usize,
}

pub fn run(seed: u64, faults: &[Fault]) {
    let (began, site) = (Instant::now(), Site::new());
    let commit = site.coordinator.build().commit().to_owned();
    let version = Version { number: 0, quality: Quality::Good, has_extras: true, commit };
    let (orders, diary, memory, ends, looks) = Default::default();
    let mut run = Run { orders, site, seed, began, diary, memory, version, ends, looks };
    let first = run.write_fleet(&run.version);
    run.site.coordinator.run(&["apply", &first, "--yes"]).ok();
    run.site.add_nodes();
    run.site.coordinator.wait_until_converged(NODES);
    run.memory.first = Some(Look::at(&run.site));
    run.announce("the faults begin");

    for (step, fault) in faults.iter().enumerate() {
        let next = Instant::now() + PACE;
        run.end_troubles(|_, end| end <= step);
        run.note(format!("fault {step}: {fault:?}"));
        run.inflict(step, fault);
        // Halfway, so that a look falls among the fault's consequences.
        sleep(next.saturating_duration_since(Instant::now()) / 2);
        run.check();
        sleep(next.saturating_duration_since(Instant::now()));
        if (step + 1) % ROUND == 0 && step + 1 < faults.len() {
            run.end_round();
        }
    }
    let look = run.end_round();
    let idle = IDLE[usize::from(faults.len() > 2 * ROUND)];
    run.fall_idle(idle);
    let caught = sabotage::each_is_caught(&run.memory, &look);

    let mut kinds = BTreeMap::new();
    faults.iter().for_each(|fault| *kinds.entry(fault.kind).or_insert(0) += 1);
    let (tally, looks) = (std::mem::take(&mut run.memory.tally), run.looks);
    let processor = run.processor_time();
    println!(
        "seed {seed}: {} faults on {NODES} nodes in {:.0?}, with {processor:.0?} of CPU",
        faults.len(),
        began.elapsed()
    );
    println!("{looks} looks, {} checks, no violation; converged, and wrote nothing for {idle:?}", looks * RULES.len());
    println!("the checkers caught all {caught} sabotages");
    kinds.iter().for_each(|(kind, count)| println!("{count:>7} {kind:?}"));
    tally.iter().for_each(|(what, count)| println!("{count:>7} {what}"));
    for what in IN_EVERY_RUN.iter().chain(IN_A_LONG_RUN.iter().filter(|_| faults.len() > 2 * ROUND)) {
        assert!(tally.get(what).is_some_and(|count| *count > 0), "the run had no {what}");
    }
}

/// How many nodes have content whose trigger fails.
fn poisoned(look: &Look) -> usize {
    look.machines.iter().filter(|sight| sight.files.get(CONFIG).is_some_and(|config| config.contains("Poison"))).count()
}

impl Run {
    fn note(&mut self, what: String) {
        self.diary.push(format!("{} {what}", humantime::format_rfc3339_millis(SystemTime::now())));
    }

    fn announce(&mut self, what: &str) {
        println!("{:>5} s: {what}", self.began.elapsed().as_secs());
        self.note(what.to_owned());
    }

    fn count(&mut self, what: &'static str) {
        *self.memory.tally.entry(what).or_default() += 1;
    }

    fn begin(&mut self, who: Who, trouble: Trouble, end: usize) {
        if let (Some(node), Trouble::Down) = (who, trouble) {
            self.memory.kills[node] += usize::from(!self.site.has(who, &[trouble]));
        }
        self.site.set(who, trouble, true);
        self.ends.entry((who, trouble)).and_modify(|known| *known = end.max(*known)).or_insert(end);
    }

    fn end_troubles(&mut self, is_over: impl Fn((Who, Trouble), usize) -> bool) {
        for ((who, trouble), _) in Vec::from_iter(self.ends.extract_if(.., |what, end| is_over(*what, *end))) {
            self.note(format!("no longer {trouble:?}: {}", who.map_or("the coordinator".into(), name)));
            if (who, trouble) == (None, Trouble::Down) {
                // So that the second in which a node went offline tells which coordinator found that.
                let past = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().subsec_nanos();
                sleep(Duration::from_secs(1) - Duration::from_nanos(past.into()));
                self.memory.note_start();
            }
            self.site.set(who, trouble, false);
            if let Some((_, unheard)) = &mut self.memory.unheard {
                // What a node has sent waits in the socket of a frozen coordinator, so only its own troubles count.
                let silences = [Trouble::Down, Trouble::Frozen, Trouble::Cut];
                unheard.retain(|node| self.site.has(Some(*node), &silences) || self.site.has(None, &[Trouble::Cut]));
            }
        }
    }

    fn inflict(&mut self, step: usize, &Fault { kind, node, lasts, coin }: &Fault) {
        let (who, end) = (Some(node), step + lasts);
        match kind {
            Kind::KillAgent => {
                self.memory.kills[node] += usize::from(!self.site.has(who, &[Trouble::Down]));
                self.site.kill_agent(node);
            }
            Kind::KillLauncher => {
                self.site.kill_launcher(node);
                self.begin(who, Trouble::Down, step + 1);
            }
            Kind::KillNode => self.begin(who, Trouble::Down, end),
            Kind::FreezeNode => self.begin(who, Trouble::Frozen, end),
            Kind::CutNode => self.begin(who, Trouble::Cut, end),
            Kind::BlockUdp => self.begin(who, Trouble::WithoutUdp, end + 20),
            Kind::FillNode => self.begin(who, Trouble::Full, end),
            Kind::EditFile | Kind::DeleteFile => self.meddle(node, if coin { CONFIG } else { LARGE }, kind),
            Kind::KillCoordinator => {
                // After a start no wave begins until every node has called, which would stall most of the run.
                if coin {
                    self.ends.values_mut().for_each(|other| *other = end.min(*other));
                }
                self.begin(None, Trouble::Down, end);
            }
            Kind::FreezeCoordinator => self.begin(None, Trouble::Frozen, end),
            Kind::CutCoordinator => self.begin(None, Trouble::Cut, end),
            Kind::FillCoordinator => self.begin(None, Trouble::Full, end),
            Kind::ApplyInWaves => self.apply(false, |_| {}),
            Kind::ApplyAtOnce => self.apply(true, |_| {}),
            Kind::ApplyRemoval => {
                self.version.has_extras ^= true;
                self.apply(coin, |_| {});
            }
            Kind::ApplyInvalid => self.apply(coin, |version| version.quality = Quality::Invalid),
            Kind::ApplyFailingTrigger => self.apply(coin, |version| version.quality = Quality::Poison),
            Kind::Rollback => self.order(&["rollback"], false),
            Kind::Upgrade => {
                let own = self.site.coordinator.build().commit();
                self.version.commit = if self.version.commit == own { GOOD_COMMIT } else { own }.to_owned();
                self.apply(node % 3 > 0, |_| {});
            }
            Kind::UpgradeToFaulty => {
                self.apply(node % 3 > 0, |it| it.commit = FAULTY_COMMITS[usize::from(coin)].to_owned())
            }
        }
    }

    fn meddle(&mut self, node: usize, path: &'static str, how: Kind) {
        self.memory.by_hand.insert((node, path));
        let path = self.site.machines[node].agent.path(path);
        // The file may be gone already, or the disk full.
        let _ = if how == Kind::DeleteFile { fs::remove_file(path) } else { fs::write(path, BY_HAND) };
    }

    fn write_fleet(&self, version: &Version) -> String {
        let (file, source) = (format!("{}.toml", version.number), format!("{}.large", version.number));
        self.site.coordinator.write(&source, version.large());
        self.site.coordinator.write(&file, version.toml(&source));
        file
    }

    /// `spoil` holds for this version only.
    fn apply(&mut self, at_once: bool, spoil: impl Fn(&mut Version)) {
        self.version.number += 1;
        let mut version = self.version.clone();
        spoil(&mut version);
        let file = self.write_fleet(&version);
        let is_bad = version.quality != Quality::Good || version.commit != self.version.commit;
        self.order(&["apply", &file, "--at-once"][..2 + usize::from(at_once)], is_bad);
    }

    fn order(&mut self, arguments: &[&str], is_bad: bool) {
        let mut command = self.site.coordinator.command(arguments);
        let output = self.site.coordinator.fleet_dir().join(format!("{}.out", self.diary.len()));
        let process = Process::spawn(command.args(["--yes", "--wait", "none"]), &output);
        self.orders.push(Order { process, output, is_bad });
    }

    fn hear_orders(&mut self) {
        for order in Vec::from_iter(self.orders.extract_if(.., |order| order.process.exit_status().is_some())) {
            let said = fs::read_to_string(&order.output).unwrap();
            let last = said.lines().last().unwrap_or_default();
            self.note(format!("muster: {last}"));
            let revision = last.strip_prefix("Revision ").and_then(|rest| rest.split_once(" is accepted"));
            let Some(revision) = revision.map(|(number, _)| number.parse::<u64>().unwrap()) else {
                assert!(!said.contains("panicked"), "{said}");
                self.count("orders that were refused, or found no coordinator");
                continue;
            };
            self.count("orders that were accepted");
            self.memory.acknowledged_revision = self.memory.acknowledged_revision.max(revision);
            self.memory.bad_revisions.extend(order.is_bad.then_some(revision));
        }
    }

    fn check(&mut self) -> Look {
        self.hear_orders();
        let look = Look::at(&self.site);
        self.looks += 1;
        for (rule, checker) in RULES {
            if let Err(why) = checker(&mut self.memory, &look) {
                panic!("rule {rule}, is broken: {why}");
            }
        }
        look
    }

    /// The rules are checked while it waits.
    #[track_caller]
    fn wait_until(&mut self, what: &str, condition: impl Fn(&Self, &Look) -> bool) -> Look {
        let deadline = Instant::now() + 2 * PATIENCE;
        loop {
            let look = self.check();
            if condition(self, &look) {
                return look;
            }
            if Instant::now() > deadline {
                let told = look.told.map(|told| {
                    let nodes = told.nodes.iter().filter(|node| !node.converged);
                    let nodes = Vec::from_iter(nodes.map(|node| format!("{}: {:?}", node.name, node.reason)));
                    format!("{}\n{}", told.rollout, nodes.join("\n"))
                });
                panic!("gave up waiting for {what}\n{}", told.unwrap_or_default());
            }
            sleep(PACE);
        }
    }

    fn end_round(&mut self) -> Look {
        self.settle();
        self.outlast_the_coordinator();
        self.settle();
        self.converge()
    }

    /// Ends every trouble. With no new revision to free a node that is stuck, the latest must go out or be taken back.
    fn settle(&mut self) {
        self.announce("every trouble ends");
        self.end_troubles(|_, _| true);
        let look = self.wait_until("the fleet to settle by itself", |run, look| {
            let Told { nodes, rollout } = look.told.as_ref().unwrap();
            let is_over = match rollout["state"].as_str().unwrap() {
                "done" => nodes.iter().all(|node| node.converged) || run.has_failed_a_latecomer(&rollout["revision"]),
                "halted" => rollout["returning"] == 0,
                _ => false,
            };
            let is_at_rest = nodes.iter().all(|node| node.online && node.json["state"] != "working");
            run.orders.is_empty() && is_over && is_at_rest && poisoned(look) == 0
        });
        if look.told.unwrap().nodes.iter().all(|node| node.converged) {
            self.count("times that the fleet has converged with no new revision");
        }
    }

    /// Such a node is taken back, and stays behind until the next revision.
    fn has_failed_a_latecomer(&self, revision: &Value) -> bool {
        let events = self.site.coordinator.run(&["events", "--limit", "5000"]).ok();
        events.contains(&format!("revision {revision} failed on this node"))
    }

    /// With the coordinator gone, nodes must undo a change whose trigger fails and put a file back, some of them across
    /// a power failure. One node cannot reach the coordinator when it returns.
    fn outlast_the_coordinator(&mut self) {
        self.announce("a trigger fails and files are deleted, with the coordinator gone");
        self.site.machines.iter().for_each(|machine| machine.agent.write(HOLD, ""));
        self.apply(true, |version| version.quality = Quality::Poison);
        self.wait_until("a trigger to run", |run, look| run.orders.is_empty() && poisoned(look) > 0);
        self.begin(None, Trouble::Down, 0);
        let held = poisoned(&self.check());
        (0..NODES).step_by(5).for_each(|node| self.begin(Some(node), Trouble::Down, 0));
        self.site.machines.iter().for_each(|machine| fs::remove_file(machine.agent.path(HOLD)).unwrap());
        (0..NODES).for_each(|node| self.meddle(node, LARGE, Kind::DeleteFile));
        self.end_troubles(|(who, _), _| who.is_some());
        self.wait_until("all files to be put back", |run, look| run.memory.by_hand.is_empty() && poisoned(look) == 0);
        *self.memory.tally.entry("failed triggers undone with no coordinator").or_default() += held;

        self.begin(Some(NODES - 1), Trouble::Cut, 0);
        self.end_troubles(|(who, _), _| who.is_none());
        self.check();
    }

    /// Applies a last version, without the files that come and go.
    fn converge(&mut self) -> Look {
        self.version.has_extras = false;
        let before = self.memory.acknowledged_revision;
        self.announce("the last apply");
        self.apply(false, |_| {});
        self.wait_until("the last apply", |run, _| run.orders.is_empty());
        assert!(self.memory.acknowledged_revision > before, "the last apply was refused");
        let look = self.wait_until("convergence", |_, look| {
            let told = look.told.as_ref().unwrap();
            assert!(told.rollout["state"] != "halted", "the last rollout has halted: {}", told.rollout);
            told.rollout["state"] == "done" && told.nodes.iter().all(|node| node.converged && node.healthy)
        });
        for (node, sight) in look.machines.iter().enumerate() {
            let (name, agent) = (name(node), &self.site.machines[node].agent);
            assert_eq!(look.told.as_ref().unwrap().nodes[node].commit, self.version.commit, "{name}");
            assert_eq!(
                (&sight.files[CONFIG], sight.files[MOTD].as_str()),
                (&self.version.config(), ORIGINAL),
                "{name}"
            );
            assert!(sight.files[LARGE] == self.version.large(), "{name} has another {LARGE}");
            assert!(!agent.path(EXTRA).parent().unwrap().exists(), "{name} still has the directory of {EXTRA}");
            assert!(!sight.files.keys().any(|path| path.ends_with('~')), "{name} has a draft left");
            assert!(!agent.log().contains("panicked"), "{name} has panicked");
        }
        assert!(!self.site.coordinator.log().contains("panicked"), "the coordinator has panicked");
        self.count("times that the fleet has converged");
        self.announce("converged");
        look
    }

    /// Old blobs and the last events may still be on their way, so the quiet begins at the last write.
    fn fall_idle(&mut self, idle: Duration) {
        let disks = || self.site.machines.iter().map(|machine| &machine.disk).chain([&self.site.disk]);
        let stamps = || disks().flat_map(|disk| disk.stamps()).collect::<BTreeMap<_, _>>();
        let (mut known, mut since, began) = (stamps(), Instant::now(), Instant::now());
        wait_for("the fleet to write nothing", || {
            sleep(PACE);
            let now = stamps();
            if now != known {
                let written = Vec::from_iter(now.keys().filter(|path| now.get(*path) != known.get(*path)));
                assert!(began.elapsed() < PATIENCE / 2, "rule 9 is broken: an idle fleet writes {written:?}");
                (known, since) = (now, Instant::now());
            }
            since.elapsed() >= IDLE[0]
        });
        holds_for(idle - IDLE[0], "an idle fleet writes nothing", || {
            sleep(PACE);
            stamps() == known
        });
    }

    /// Of this process and all that it has started. It stops the fleet, because only what has ended is counted.
    fn processor_time(&mut self) -> Duration {
        self.site.machines.iter_mut().for_each(|machine| assert!(machine.agent.stop().success()));
        assert!(self.site.coordinator.stop().success());
        let usages = [UsageWho::RUSAGE_SELF, UsageWho::RUSAGE_CHILDREN].map(|who| getrusage(who).unwrap());
        let times = usages.iter().flat_map(|usage| [usage.user_time(), usage.system_time()]);
        times.map(|time| Duration::new(time.tv_sec() as u64, time.tv_usec() as u32 * 1000)).sum()
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let last = &self.diary[self.diary.len().saturating_sub(100)..];
            eprintln!("──── MUSTER_CHAOS_SEED={}, after {:.0?}\n{}", self.seed, self.began.elapsed(), last.join("\n"));
        }
    }
}
