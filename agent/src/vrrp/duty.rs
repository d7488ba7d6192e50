//! What the agent does for one generated instance: its track files, its hooks and its cloud address.

use std::collections::VecDeque;
use std::fs;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use muster_shared::desired::{Command, TRACK_DIRECTORY, Track, VipSpec};
use muster_shared::names::Name;
use muster_shared::report::{CheckState, CheckStatus};
use tokio::sync::Notify;
use tokio::task::spawn_blocking;

use super::tracks;
use crate::floating::Mover;
use crate::host::lock;
use crate::host::process::Process;
use crate::layout::Layout;

const HOOK_TIMEOUT: Duration = Duration::from_secs(60);
/// A VIP that flaps faster than its hooks run loses its oldest round trips.
const MAX_WAITING: usize = 16;

pub struct Duty {
    layout: Layout,
    spec: VipSpec,
    /// Whether it is master, once keepalived has said.
    is_master: Option<bool>,
    hooks: Arc<Mutex<Hooks>>,
    mover: Option<Mover>,
    news: Arc<Notify>,
}

#[derive(Default)]
struct Hooks {
    waiting: VecDeque<(bool, VipSpec)>,
    is_running: bool,
    problem: Option<String>,
}

impl Duty {
    /// `news` is told when [`Self::problem`] or [`Self::is_idle`] may have changed.
    pub fn new(layout: &Layout, spec: &VipSpec, news: &Arc<Notify>) -> Self {
        let (is_master, hooks, mover) = Default::default();
        Self { layout: layout.clone(), spec: spec.clone(), is_master, hooks, mover, news: news.clone() }
    }

    pub fn aim(&mut self, spec: &VipSpec, checks: &[CheckStatus]) {
        if (&spec.on_master, &spec.on_backup) != (&self.spec.on_master, &self.spec.on_backup) {
            // The problem makes the node unhealthy, which would stop the very rollout that mends the hook.
            lock(&self.hooks).problem = None;
        }
        self.spec.clone_from(spec);
        if self.mover.as_ref().map(Mover::spec) != spec.floating.as_ref() {
            self.mover = spec.floating.clone().map(|floating| Mover::start(floating, self.news.clone()));
            self.mover.iter().for_each(|mover| mover.set_master(self.is_master == Some(true)));
        }
        if let Some(is_unfit) = is_unfit(&spec.track, checks) {
            tracks::set(&self.layout, Track::Unfit(&spec.name), is_unfit);
        }
    }

    pub fn set_master(&mut self, is_master: bool) {
        tracks::set(&self.layout, Track::Holder(&self.spec.name), is_master);
        if self.is_master.replace(is_master) == Some(is_master) {
            return;
        }
        self.mover.iter().for_each(|mover| mover.set_master(is_master));
        let mut hooks = lock(&self.hooks);
        if hooks.waiting.len() >= MAX_WAITING {
            hooks.waiting.drain(..2);
        }
        hooks.waiting.push_back((is_master, self.spec.clone()));
        if !std::mem::replace(&mut hooks.is_running, true) {
            let (layout, hooks, news) = (self.layout.clone(), self.hooks.clone(), self.news.clone());
            spawn_blocking(move || run_hooks(&layout, &hooks, &news));
        }
    }

    /// Its instance is not in keepalived's config: not yet, or no longer.
    pub fn set_absent(&mut self) {
        if self.is_master.is_some() {
            self.set_master(false);
        }
    }

    pub fn masters_met(&self) {
        self.mover.iter().for_each(Mover::masters_met);
    }

    pub fn problems(&self) -> impl Iterator<Item = String> {
        [self.mover.as_ref().and_then(Mover::problem), lock(&self.hooks).problem.clone()].into_iter().flatten()
    }

    pub fn is_idle(&self) -> bool {
        !lock(&self.hooks).is_running
    }

    pub fn remove_files(&self) {
        let name = &self.spec.name;
        let tracked = [Track::Holder(name), Track::Unfit(name)].map(|track| self.layout.locate(track.path()));
        tracked.into_iter().chain([told(&self.layout, name)]).for_each(|path| _ = fs::remove_file(path));
    }
}

/// `None` while a check has no verdict. The file then stays as it is: 1 after a boot, and as it was after a restart.
fn is_unfit(tracked: &[Name], checks: &[CheckStatus]) -> Option<bool> {
    let is = |name: &Name, state| checks.iter().any(|check| check.name == *name && check.state == state);
    let any_fails = tracked.iter().any(|name| is(name, CheckState::Failing));
    (any_fails || tracked.iter().all(|name| is(name, CheckState::Passing))).then_some(any_fails)
}

/// Has the role whose hook ran last, so that the next agent does not run it again.
fn told(layout: &Layout, vip: &Name) -> PathBuf {
    layout.locate(TRACK_DIRECTORY).join(format!("told.{vip}"))
}

fn run_hooks(layout: &Layout, hooks: &Mutex<Hooks>, news: &Notify) {
    let next = || {
        let mut hooks = lock(hooks);
        hooks.is_running = !hooks.waiting.is_empty();
        news.notify_one();
        hooks.waiting.pop_front()
    };
    while let Some((is_master, spec)) = next() {
        let (role, hook) = if is_master { ("master", &spec.on_master) } else { ("backup", &spec.on_backup) };
        let told = told(layout, &spec.name);
        if fs::read(&told).is_ok_and(|last| last == role.as_bytes()) {
            continue;
        }
        // The agent dies during the hook: the next one runs that of whichever role it finds.
        let _ = fs::remove_file(&told);
        let failure = hook.as_ref().and_then(|hook| run_hook(hook, role, &spec).err());
        let problem = failure.map(|error| format!("on_{role} failed: {error:#}"));
        problem
            .iter()
            .for_each(|problem| tracing::warn!("VIP {}: {}", spec.name, muster_shared::text::one_line(problem)));
        lock(hooks).problem = problem;
        let _ = fs::write(&told, role);
    }
}

fn run_hook(hook: &Command, role: &str, spec: &VipSpec) -> anyhow::Result<String> {
    let addresses: Vec<_> = spec.addresses.iter().map(ToString::to_string).collect();
    Process::new(&hook.program, &hook.arguments, HOOK_TIMEOUT)
        .env("MUSTER_VIP", spec.name.as_str())
        .env("MUSTER_VIP_STATE", role)
        .env("MUSTER_VIP_ADDRESSES", addresses.join(" "))
        .env("MUSTER_VIP_INTERFACE", &spec.interface)
        .run()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_failed_hook_is_forgotten_once_it_is_changed() {
        let (root, news) = (tempfile::tempdir().unwrap(), Arc::default());
        let spec = |program: &str| VipSpec {
            name: "front".parse().unwrap(),
            addresses: Vec::new(),
            interface: "eth0".into(),
            track: Vec::new(),
            on_master: None,
            on_backup: Some(Command { program: program.into(), arguments: Vec::new() }),
            floating: None,
        };
        let mut duty = Duty::new(&Layout::new(Some(root.path().into())), &spec("false"), &news);
        duty.set_master(false);
        while !duty.is_idle() {
            news.notified().await;
        }
        let problems = ["false", "true"].map(|program| {
            duty.aim(&spec(program), &[]);
            duty.problems().count()
        });
        assert_eq!(problems, [1, 0]);
    }

    #[test]
    fn one_failing_check_decides_and_one_without_a_verdict_decides_nothing() {
        let names: [Name; 2] = ["a", "b"].map(|name| name.parse().unwrap());
        let judge = |states: &[CheckState]| {
            let status =
                |(name, state): (&Name, &CheckState)| CheckStatus { name: name.clone(), state: *state, message: None };
            is_unfit(&names, &names.iter().zip(states).map(status).collect::<Vec<_>>())
        };
        assert_eq!(judge(&[CheckState::Passing, CheckState::Passing]), Some(false));
        assert_eq!(judge(&[CheckState::Unknown, CheckState::Failing]), Some(true));
        assert_eq!([judge(&[CheckState::Passing, CheckState::Unknown]), judge(&[CheckState::Passing])], [None; 2]);
    }
}
