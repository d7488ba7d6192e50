//! Deals the faults, looks at the fleet after each, and now and then lets it converge.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::thread::sleep;
use std::time::{Duration, Instant};

use muster_tests::{PATIENCE, Process, holds_for, wait_for};
use nix::sys::resource::{UsageWho, getrusage};

use crate::faults::{Fault, Kind};
use crate::fleet::{BY_HAND, CONFIG, EXTRA, FAULTY_COMMITS, GOOD_COMMIT, LARGE, MOTD, ORIGINAL, Quality, Version};
use crate::look::Look;
use crate::rules::{Memory, RULES};
use crate::site::{Site, Trouble, Who};
use crate::{NODES, name, sabotage};

/// From one fault to the next, unless the machine is too busy for that.
const PACE: Duration = Duration::from_millis(300);
/// After this many faults the fleet must converge.
const ROUND: usize = 250;
/// Longer than the agent's heartbeat; and for a long run, than its sweep.
const IDLE: [Duration; 2] = [Duration::from_secs(6), Duration::from_secs(65)];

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
            run.converge();
        }
    }
    run.outlast_the_coordinator();
    let look = run.converge();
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
}

impl Run {
    fn note(&mut self, what: String) {
        self.diary.push(format!("{} {what}", humantime::format_rfc3339_millis(std::time::SystemTime::now())));
    }

    fn count(&mut self, what: &'static str) {
        *self.memory.tally.entry(what).or_default() += 1;
    }

    fn begin(&mut self, who: Who, trouble: Trouble, end: usize) {
        self.site.set(who, trouble, true);
        self.ends.entry((who, trouble)).and_modify(|known| *known = end.max(*known)).or_insert(end);
    }

    fn end_troubles(&mut self, is_over: impl Fn((Who, Trouble), usize) -> bool) {
        for ((who, trouble), _) in Vec::from_iter(self.ends.extract_if(.., |what, end| is_over(*what, *end))) {
            self.note(format!("no longer {trouble:?}: {}", who.map_or("the coordinator".into(), name)));
            if (who, trouble) == (None, Trouble::Down) {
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
            Kind::KillAgent => self.site.kill_agent(node),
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
            assert!(Instant::now() < deadline, "gave up waiting for {what}");
            sleep(PACE);
        }
    }

    /// Every node must put a file back with the coordinator gone, some of them across a power failure.
    fn outlast_the_coordinator(&mut self) {
        self.note("the coordinator is killed, and files are changed by hand".into());
        self.begin(None, Trouble::Down, 0);
        (0..NODES).step_by(5).for_each(|node| self.begin(Some(node), Trouble::Down, 0));
        (0..NODES).for_each(|node| self.meddle(node, LARGE, Kind::DeleteFile));
        self.end_troubles(|(who, _), _| who.is_some());
        self.wait_until("all files to be put back", |run, _| run.memory.by_hand.is_empty());
    }

    /// Ends every trouble, and applies a last version, without the files that come and go.
    fn converge(&mut self) -> Look {
        self.end_troubles(|_, _| true);
        self.wait_until("every node to be back and at rest", |run, look| {
            let is_at_rest = |node: &muster_tests::Node| node.online && node.json["state"] != "working";
            run.orders.is_empty() && look.told.as_ref().unwrap().nodes.iter().all(is_at_rest)
        });
        self.version.has_extras = false;
        let before = self.memory.acknowledged_revision;
        self.note("the last apply".into());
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
