//! Upgrade under fire. Each fault ends with a working agent that says what happened, with no help from outside.

use std::fs;
use std::time::Duration;

use muster_shared::desired::Release;
use muster_shared::stamp::{self, Stamp};
use muster_tests::{Agent, Build, Candidate, StandIn, holds_for, wait_for};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use nix::sys::signal::{Signal, kill, killpg};

const STATE: &str = "/var/lib/muster-agent";
/// For a trial that must not run out, however loaded the machine is.
const AMPLE: u64 = 600;

struct Scene {
    agent: Agent,
    stand_in: StandIn,
}

impl Scene {
    fn new() -> Self {
        let stand_in = StandIn::start();
        let scene = Self { agent: Agent::start(&Build::current(), &stand_in.token.reveal()), stand_in };
        scene.wait_until_on(Build::current().commit());
        scene
    }

    fn ask_for(&self, release: &Release) {
        self.stand_in.want(vec![self.stand_in.file("/etc/motd", "hello")], Some(release.clone()));
    }

    fn roll_out(&self, candidate: &Candidate, trial_seconds: u64) -> Release {
        let release = self.stand_in.release(&candidate.commit, &candidate.path(), trial_seconds);
        self.ask_for(&release);
        release
    }

    #[track_caller]
    fn wait_until_on(&self, commit: &str) {
        self.stand_in.wait_for(&format!("agent {commit} to be kept"), |heard| heard.settled_commit() == Some(commit));
    }

    /// The agent of commit `back_on` reports the release as failed, and still does its job.
    #[track_caller]
    fn expect_failure(&self, release: &Release, back_on: &str, cause: &str) {
        let failure = || self.stand_in.script().upgrade.clone()?.failed;
        let attempt = (release.binary.unwrap().hash, release.asked_in);
        wait_for("the failure to be reported", || {
            failure().is_some_and(|failed| (failed.binary, failed.asked_in) == attempt)
        });
        assert!(failure().unwrap().cause.contains(cause), "{:?}", failure());
        assert_eq!(self.stand_in.script().settled_commit(), Some(back_on));
        self.agent.write("/etc/motd", "changed by hand");
        wait_for("the file to be put back", || self.agent.read("/etc/motd").as_deref() == Some("hello"));
    }

    #[track_caller]
    fn expect_kept(&self, commit: &str) {
        self.stand_in.wait_for(&format!("agent {commit} to be kept"), |heard| {
            assert_eq!(heard.upgrade.as_ref().and_then(|upgrade| upgrade.failed.as_ref()), None);
            heard.settled_commit() == Some(commit)
        });
    }

    fn count_files(&self, directory: &str) -> usize {
        fs::read_dir(self.agent.path(format!("{STATE}/{directory}"))).map_or(0, Iterator::count)
    }
}

#[test]
fn a_release_that_exits_is_rolled_back_and_not_tried_again_until_somebody_asks() {
    let mut scene = Scene::new();
    let release = scene.roll_out(&Candidate::faulty("exits"), AMPLE);
    scene.expect_failure(&release, Build::current().commit(), "exited with status 1");

    let switches = |scene: &Scene| scene.agent.log().matches("switching to agent").count();
    scene.agent.restart();
    scene.ask_for(&release);
    scene.stand_in.wait_for("a verdict", |heard| heard.verdict().is_some());
    holds_for(Duration::from_secs(2), "it is left alone", || {
        switches(&scene) == 1 && scene.count_files("incoming") == 0
    });

    let again = Release { asked_in: 2, ..release };
    scene.ask_for(&again);
    scene.expect_failure(&again, Build::current().commit(), "exited with status 1");
    assert_eq!((switches(&scene), scene.count_files("slots")), (2, 0));
}

#[test]
fn a_release_that_hangs_or_never_connects_is_rolled_back() {
    let scene = Scene::new();
    for (fault, cause) in [("hangs", "hung"), ("never-connects", "did not reach the coordinator within 3 s")] {
        let release = scene.roll_out(&Candidate::faulty(fault), 3);
        scene.expect_failure(&release, Build::current().commit(), cause);
        assert_eq!(scene.agent.pids().len(), 2, "the candidate is gone");
    }
}

#[test]
fn a_release_that_crashes_in_a_loop_after_its_trial_gives_way_to_the_one_before() {
    let scene = Scene::new();
    scene.roll_out(&Candidate::good("before"), AMPLE);
    scene.expect_kept("before");
    let release = scene.roll_out(&Candidate::faulty("crashes-later"), AMPLE);
    scene.expect_kept("crashes-later");
    scene.agent.write("/crash", "");
    scene.expect_failure(&release, "before", "times in a row after its trial");
}

#[test]
fn a_binary_that_is_truncated_or_for_another_architecture_never_takes_over() {
    let scene = Scene::new();
    let candidate = Candidate::good("broken");
    let whole = fs::read(candidate.path()).unwrap();
    let mut foreign = whole.clone();
    foreign[Stamp::find(&whole).unwrap().1].copy_from_slice(&stamp::encode([stamp::AGENT, "broken", "1", "s390x"]));
    // Its stamp lies, so only the kernel can tell. The field is the ELF header's machine, and 0 is none.
    let mut mislabelled = whole.clone();
    mislabelled[18..20].fill(0);

    for (bytes, cause) in
        [(&whole[..whole.len() / 2], "cut short"), (&foreign, "built for s390x"), (&mislabelled, "Exec format error")]
    {
        fs::write(candidate.path(), bytes).unwrap();
        let release = scene.roll_out(&candidate, AMPLE);
        scene.expect_failure(&release, Build::current().commit(), cause);
    }
}

#[test]
fn an_outage_during_the_trial_does_not_brand_a_good_release() {
    let scene = Scene::new();
    let release = scene.roll_out(&Candidate::faulty("waits"), 8);
    scene.agent.wait_for_trial(&release);
    scene.stand_in.script().deaf = true;
    scene.agent.write("/go", "");
    wait_for("the old agent to find no coordinator either", || {
        let status = scene.agent.run(&["status", "--json"]).json();
        status["commit"] == Build::current().commit() && status["link"].to_string().contains("no answer")
    });
    scene.stand_in.script().deaf = false;
    scene.expect_kept("waits");
    let fetches =
        scene.stand_in.script().fetches.iter().filter(|(hash, _)| *hash == release.binary.unwrap().hash).count();
    assert_eq!(fetches, 1);
}

#[test]
fn a_machine_that_is_frozen_during_the_trial_does_not_brand_a_good_release() {
    let scene = Scene::new();
    let release = scene.roll_out(&Candidate::faulty("waits"), 15);
    scene.agent.wait_for_trial(&release);
    scene.agent.suspend();
    holds_for(Duration::from_secs(17), "the candidate is frozen", || scene.agent.pids().len() == 2);
    scene.agent.wake();
    scene.agent.write("/go", "");
    scene.expect_kept("waits");
    assert!(!scene.agent.log().contains("giving up"));
}

#[test]
fn an_agent_that_falls_silent_after_its_trial_is_killed_and_started_again() {
    let scene = Scene::new();
    scene.roll_out(&Candidate::good("next"), AMPLE);
    scene.expect_kept("next");
    let (silent, sessions) = (scene.agent.pids()[1], scene.stand_in.script().greetings.len());
    kill(silent, Signal::SIGSTOP).unwrap();
    scene.stand_in.wait_for("a new session", |heard| heard.greetings.len() > sessions);
    scene.expect_kept("next");
    assert!(scene.agent.log().contains("hung, and was killed") && !scene.agent.pids().contains(&silent));
}

#[test]
fn a_trial_outlasts_restarts_and_kills_and_a_second_upgrade_follows_it() {
    let mut scene = Scene::new();
    let first = scene.roll_out(&Candidate::faulty("waits"), AMPLE);
    for _ in 0..6 {
        scene.agent.wait_for_trial(&first);
        assert!(scene.agent.stop().success());
        scene.agent.restart();
    }
    scene.agent.wait_for_trial(&first);
    let [launcher, candidate] = scene.agent.pids()[..] else { panic!("expected a launcher and its child") };
    kill(launcher, Signal::SIGKILL).unwrap();
    wait_for("the candidate to die with its launcher", || fs::read_link(format!("/proc/{candidate}/exe")).is_err());
    scene.agent.restart();

    scene.agent.wait_for_trial(&first);
    scene.roll_out(&Candidate::good("second"), AMPLE);
    scene.agent.write("/go", "");
    scene.expect_kept("second");
    assert!(scene.stand_in.script().farewells.contains(&"upgrading".into()));
}

#[test]
fn power_may_fail_at_each_step_of_the_switch() {
    let mut scene = Scene::new();
    scene.roll_out(&Candidate::good("first"), AMPLE);
    scene.expect_kept("first");

    // A step is a file that appears, moves or goes. Each round lets one more pass, until an upgrade has no more.
    for step in 1.. {
        let steps = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC).unwrap();
        for directory in ["", "incoming", "slots"] {
            let flags = AddWatchFlags::IN_CREATE | AddWatchFlags::IN_MOVED_TO | AddWatchFlags::IN_DELETE;
            steps.add_watch(&scene.agent.path(format!("{STATE}/{directory}")), flags).unwrap();
        }
        let (commit, group) = (format!("step-{step}"), nix::unistd::getpgid(Some(scene.agent.pids()[0])).unwrap());
        scene.roll_out(&Candidate::good(&commit), AMPLE);
        let mut passed = 0;
        wait_for("the next step", || {
            let mut waiting = [nix::poll::PollFd::new(std::os::fd::AsFd::as_fd(&steps), nix::poll::PollFlags::POLLIN)];
            while passed < step && nix::poll::poll(&mut waiting, 300u16).unwrap() > 0 {
                passed += steps.read_events().unwrap().len();
            }
            passed >= step || scene.stand_in.script().settled_commit() == Some(&commit)
        });
        killpg(group, Signal::SIGKILL).unwrap();
        scene.agent.kill();
        scene.stand_in.script().upgrade = None;
        scene.agent.restart_with("");
        scene.expect_kept(&commit);
        if passed < step {
            assert!(step > 8, "an upgrade has more steps than {passed}");
            break;
        }
    }
    assert_eq!((scene.count_files("slots"), scene.count_files("incoming")), (2, 0));
}

#[test]
fn a_slot_that_rots_on_disk_is_fetched_again() {
    let mut scene = Scene::new();
    let release = scene.roll_out(&Candidate::good("next"), AMPLE);
    scene.expect_kept("next");
    scene.agent.stop();
    scene.agent.write(format!("{STATE}/slots/{}", release.binary.unwrap().hash), "rot");
    scene.agent.restart();
    scene.wait_until_on(Build::current().commit());
    scene.expect_kept("next");
}

#[test]
fn going_back_needs_no_transfer_and_a_newer_launcher_leaves_the_slots_in_charge() {
    let mut scene = Scene::new();
    let build = Build::current();
    let first = scene.roll_out(&Candidate::good("first"), AMPLE);
    scene.expect_kept("first");
    scene.roll_out(&Candidate::good("second"), AMPLE);
    scene.expect_kept("second");

    let fetched = scene.stand_in.script().fetches.len();
    for release in [first.clone(), scene.stand_in.release(build.commit(), &build.agent(), AMPLE), first] {
        scene.ask_for(&release);
        scene.expect_kept(release.commit.as_str());
    }
    assert_eq!(scene.stand_in.script().fetches.len(), fetched);

    scene.agent.stop();
    let sessions = scene.stand_in.script().greetings.len();
    let newer = Candidate::good("newer");
    let mut command = std::process::Command::new(newer.path());
    let _launcher = muster_tests::Process::spawn(
        command.args(["run", "--root"]).arg(scene.agent.root()),
        &scene.agent.path("/log"),
    );
    scene.stand_in.wait_for("a new session", |heard| heard.greetings.len() > sessions);
    assert_eq!(scene.stand_in.script().greetings[sessions].commit.as_str(), "first");
}

#[test]
fn a_paused_agent_does_not_upgrade_until_it_is_resumed() {
    let scene = Scene::new();
    scene.agent.run(&["pause"]).ok();
    scene.roll_out(&Candidate::good("next"), AMPLE);
    wait_for("the agent to say why it waits", || {
        scene.agent.run(&["status"]).ok().contains("waits for the pause to end")
    });
    assert_eq!(scene.count_files("incoming"), 0);
    scene.agent.run(&["resume"]).ok();
    scene.expect_kept("next");
}
