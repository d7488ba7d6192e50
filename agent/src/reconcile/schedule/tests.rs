use super::*;
use crate::reconcile::Mode;
use crate::reconcile::group::Goal;

fn group(key: &str, stage: Stage) -> Group {
    let has_actions = stage != Stage::PlainFile;
    let members = vec![(key.to_owned(), Goal::Gone)];
    let (is_removal, units, withdrawn) = Default::default();
    Group { mode: Mode::Enforce, stage, is_removal, has_actions, units, members, withdrawn }
}

/// The seconds at which one group gets a real attempt, if each ends in `state` and sets off the watcher.
fn attempts(stage: Stage, state: ResourceState, repairs: bool, seconds: u64) -> Vec<u64> {
    let (began, mut schedule, mut times) = (Instant::now(), Schedule::default(), Vec::new());
    schedule.regroup(vec![(Arc::new(group("a", stage)), false)], false, began);
    for tick in 0..seconds * 100 {
        let now = began + Duration::from_millis(tick * 10);
        for Job { group, attempt, .. } in schedule.start(now).0 {
            times.extend((attempt != Attempt::Wait).then_some(tick / 100));
            let repaired = Vec::from_iter(repairs.then(|| "a".to_owned()));
            let report =
                Report { statuses: vec![ResourceStatus::new("a", state, None)], repaired, ..Report::default() };
            assert!(schedule.finish(&group, report, now));
            schedule.look_at("a", now);
        }
    }
    times
}

#[test]
fn a_failure_is_tried_again_ever_more_slowly_whatever_the_watcher_says() {
    let times = attempts(Stage::PlainFile, ResourceState::Failed, false, 1200);
    assert_eq!(times, [0, 2, 6, 14, 30, 62, 126, 254, 510, 810, 1110]);
}

#[test]
fn a_fight_over_a_file_slows_down_and_sooner_if_a_service_suffers() {
    let times = attempts(Stage::TriggeringFile, ResourceState::Converged, true, 200);
    assert_eq!(times, [0, 0, 0, 0, 1, 3, 7, 15, 31, 63, 123, 183]);
    let times = attempts(Stage::PlainFile, ResourceState::Converged, true, 60);
    assert_eq!(times.iter().filter(|second| **second >= 20).count(), 4);
}

/// Tells what happens on fake time. Groups are named by their keys.
struct Story {
    schedule: Schedule,
    now: Instant,
    running: BTreeMap<String, (Arc<Group>, Attempt)>,
}

impl Story {
    fn of(groups: &[(Arc<Group>, bool)]) -> Self {
        let mut story = Self { schedule: Schedule::default(), now: Instant::now(), running: BTreeMap::new() };
        story.aim(groups);
        story
    }

    fn aim(&mut self, groups: &[(Arc<Group>, bool)]) {
        let mut groups = groups.to_vec();
        groups.sort_by_key(|(group, _)| group.step().rank());
        self.schedule.regroup(groups, false, self.now);
    }

    /// What begins after so many seconds. A pass that only keeps the last good version is in brackets, and ends at once.
    fn after(&mut self, seconds: u64) -> String {
        self.now += Duration::from_secs(seconds);
        let mut names = Vec::new();
        for Job { group, attempt, .. } in self.schedule.start(self.now).0 {
            let key = group.members[0].0.clone();
            self.running.insert(key.clone(), (group, attempt));
            if attempt == Attempt::Behind {
                self.end(&key, ResourceState::Pending);
            }
            names.push(if attempt == Attempt::Behind { format!("({key})") } else { key });
        }
        names.join(" ")
    }

    fn end(&mut self, key: &str, state: ResourceState) -> &mut Self {
        let is_done = state == ResourceState::Converged;
        let statuses = vec![ResourceStatus::new(key, state, Some("why".into()))];
        let report = Report { statuses, changed: is_done, is_unfinished: !is_done, ..Report::default() };
        self.schedule.finish(&self.running.remove(key).unwrap().0, report, self.now);
        self
    }

    fn done(&mut self, key: &str) -> String {
        self.end(key, ResourceState::Converged).after(0)
    }

    fn says(&self, key: &str) -> (ResourceState, String) {
        let status = self.schedule.statuses().into_iter().find(|status| status.key == key).unwrap();
        (status.state, status.message.unwrap())
    }
}

const STAGES: [(&str, Stage); 7] = [
    ("repository", Stage::EarlyFile),
    ("packages", Stage::Packages),
    ("file", Stage::TriggeringFile),
    ("sysctl", Stage::Sysctl),
    ("firewall", Stage::Firewall),
    ("service", Stage::Service),
    ("keepalived", Stage::Keepalived),
];

fn change(key: &str) -> (Arc<Group>, bool) {
    (Arc::new(group(key, STAGES.iter().find(|(name, _)| *name == key).unwrap().1)), true)
}

#[test]
fn changes_go_in_order_however_slow_and_removals_in_reverse() {
    let mut story = Story::of(&STAGES.map(|(key, _)| change(key)));
    assert_eq!(story.after(0), "repository");
    for pair in STAGES.windows(2) {
        assert!(story.after(1000).split_whitespace().all(|name| name.starts_with('(')));
        assert_eq!(story.says(pair[1].0), (ResourceState::Pending, format!("it waits for {}", pair[0].0)));
        assert_eq!(story.done(pair[0].0).split(' ').next(), Some(pair[1].0));
    }
    story.done("keepalived");
    assert_eq!(story.schedule.busy(), None);

    story.aim(&STAGES.map(|(key, stage)| (Arc::new(Group { is_removal: true, ..group(key, stage) }), true)));
    assert_eq!(story.after(0), "keepalived");
    STAGES.windows(2).rev().for_each(|pair| assert_eq!(story.done(pair[1].0), pair[0].0));
}

#[test]
fn a_step_that_hangs_stops_no_repair_no_later_vip_change_and_no_rescue() {
    let groups = [change("packages"), change("firewall"), (change("file").0, false), change("keepalived")];
    let mut story = Story::of(&groups[..3]);
    assert_eq!(story.after(0), "packages");
    assert_eq!(story.after(5), "file (firewall)");
    story.done("file");
    story.schedule.sweep(story.now);
    assert_eq!(story.after(0), "file (firewall)");
    story.done("file");

    story.aim(&groups);
    assert_eq!((story.after(4), story.after(1)), (String::new(), "keepalived".to_owned()));
    story.schedule.is_hurried = true;
    assert_eq!(story.after(0), "firewall");
}

#[test]
fn a_failed_package_tells_why_the_rest_waits_until_a_repository_cures_it() {
    let groups = ["packages", "service", "file", "repository"].map(change);
    let mut story = Story::of(&groups[..2]);
    story.after(0);
    assert_eq!(story.end("packages", ResourceState::Failed).after(0), "");
    assert_eq!(story.says("service"), (ResourceState::Failed, "it waits for packages, which failed: why".into()));
    assert_eq!(story.schedule.busy(), None);

    // What comes later is not known to need it.
    story.aim(&groups[..3]);
    assert_eq!(story.after(0), "file");
    story.done("file");
    story.aim(&[groups[0].clone(), groups[1].clone(), groups[3].clone()]);
    assert_eq!(story.after(0), "repository");
    assert_eq!(story.done("repository"), "packages");
    assert_eq!(story.schedule.busy().unwrap(), "applying packages");
    assert_eq!(story.done("packages"), "service");
}

#[test]
fn a_failed_file_holds_up_only_its_own_service() {
    let of_app = |key, stage| (Arc::new(Group { units: ["app".to_owned()].into(), ..group(key, stage) }), true);
    let mut story =
        Story::of(&[of_app("file", Stage::ValidatedFile), of_app("app", Stage::Service), change("service")]);
    story.after(0);
    assert_eq!(story.end("file", ResourceState::Failed).after(0), "service");
    assert_eq!(story.says("app").1, "it waits for file, which failed: why");
}

#[test]
fn the_most_files_that_a_node_can_have_fail_together_and_their_status_still_fits_a_frame() {
    use muster_shared::report::Status;
    use muster_shared::wire::{MAX_RESOURCES, Message};

    let (now, mut schedule, why) = (Instant::now(), Schedule::default(), "x".repeat(1500));
    let members = (0..MAX_RESOURCES).map(|number| (format!("file:/{number:0100}"), Goal::Gone)).collect();
    schedule.regroup(vec![(Arc::new(Group { members, ..group("", Stage::TriggeringFile) }), true)], false, now);
    let group = schedule.start(now).0.remove(0).group;
    let statuses = group.keys().map(|key| ResourceStatus::new(key, ResourceState::Reverted, Some(why.clone())));
    schedule.finish(&group, Report { statuses: statuses.collect(), ..Report::default() }, now);

    let resources = schedule.statuses();
    assert_eq!((resources.len(), resources[0].message.as_ref()), (MAX_RESOURCES, Some(&why)));
    assert!(resources.iter().all(|status| status.message.is_some()));
    assert_eq!(Message::Status(Status { resources, ..Status::default() }).encode().err().map(|e| e.to_string()), None);
}
