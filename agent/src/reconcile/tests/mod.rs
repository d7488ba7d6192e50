//! The reconciler on a confined root. Some of these need root: to own files for others, to mount, and to chattr.

mod drift;
mod host;
mod modes;
mod paths;
mod trials;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use muster_shared::desired::{Command, FileSpec, OnRemove, Resource, Trigger};
use muster_shared::report::{ResourceState, ResourceStatus};
use tempfile::TempDir;
use tokio::sync::watch;
use tokio::task::JoinHandle;

use super::{Mode, Outcome, Target};
use crate::blobs::Blobs;
use crate::layout::Layout;

const PATIENCE: Duration = Duration::from_secs(120);

struct Node {
    root: TempDir,
    layout: Layout,
    blobs: Blobs,
    serial: u64,
    targets: watch::Sender<Option<Target>>,
    outcomes: watch::Receiver<Outcome>,
    task: JoinHandle<anyhow::Result<()>>,
}

impl Node {
    fn new() -> Self {
        Self::on(tempfile::tempdir().unwrap())
    }

    fn on(root: TempDir) -> Self {
        let layout = Layout::new(Some(root.path().into()));
        let blobs = Blobs::open(&layout).unwrap();
        let ((targets, taken), (told, outcomes)) = (watch::channel(None), watch::channel(Outcome::default()));
        let task = tokio::spawn(super::run(layout.clone(), blobs.clone(), taken, told));
        Self { root, layout, blobs, serial: 0, targets, outcomes, task }
    }

    async fn stop(self) -> TempDir {
        drop(self.targets);
        self.task.await.unwrap().unwrap();
        self.root
    }

    /// The disk as a power failure at this moment would leave it.
    fn image(&self) -> TempDir {
        let image = tempfile::tempdir().unwrap();
        self.sh(&format!("cp -a . {}", image.path().display()));
        image
    }

    fn file(&self, path: &str, content: &str) -> FileSpec {
        FileSpec {
            path: path.parse().unwrap(),
            content: self.blobs.put(content.as_bytes()).unwrap(),
            mode: None,
            owner: None,
            group: None,
            validate: None,
            triggers: Vec::new(),
            on_remove: OnRemove::Restore,
            sensitive: false,
            before_packages: false,
        }
    }

    fn file_with(&self, path: &str, content: &str, on_change: &str) -> FileSpec {
        FileSpec { triggers: vec![Trigger::Run(shell(on_change))], ..self.file(path, content) }
    }

    fn send(&mut self, resources: Vec<Resource>, mode: Mode, retry: bool) {
        self.serial += 1;
        let (resources, unconfirmed) = (resources.into(), Default::default());
        self.targets.send_replace(Some(Target { serial: self.serial, resources, unconfirmed, mode, retry }));
    }

    async fn reach(&mut self, resources: Vec<Resource>, mode: Mode) -> Outcome {
        self.send(resources, mode, false);
        self.verdict().await
    }

    async fn apply(&mut self, files: &[&FileSpec]) -> Outcome {
        self.reach(resources(files), Mode::Enforce).await
    }

    async fn converge(&mut self, files: &[&FileSpec]) -> Outcome {
        let outcome = self.apply(files).await;
        assert_eq!(states(&outcome), vec![ResourceState::Converged; files.len()], "{outcome:#?}");
        outcome
    }

    async fn verdict(&mut self) -> Outcome {
        self.until(|outcome| outcome.busy.is_none()).await
    }

    async fn until(&mut self, holds: impl Fn(&Outcome) -> bool) -> Outcome {
        let reached = self.outcomes.wait_for(|outcome| outcome.serial == self.serial && holds(outcome));
        let reached = tokio::time::timeout(PATIENCE, reached).await.map(|outcome| outcome.unwrap().clone());
        reached.unwrap_or_else(|_| panic!("gave up at {:#?}", *self.outcomes.borrow()))
    }

    async fn until_reads(&self, path: &str, content: &str) {
        let reads = async {
            while self.read(path).as_deref() != Some(content) {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        };
        assert!(tokio::time::timeout(PATIENCE, reads).await.is_ok(), "{path} has {:?}", self.read(path));
    }

    fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        self.layout.locate(path)
    }

    fn read(&self, path: &str) -> Option<String> {
        fs::read_to_string(self.path(path)).ok()
    }

    /// Mode, owner and group.
    fn stat(&self, path: &str) -> (u32, u32, u32) {
        let found = fs::symlink_metadata(self.path(path)).unwrap();
        (found.mode() & 0o7777, found.uid(), found.gid())
    }

    /// Changes when anything under the root is written.
    fn footprint(&self) -> String {
        self.sh("find . -printf '%p %i %C@\\n' | sort")
    }

    /// In the root.
    #[track_caller]
    fn sh(&self, script: &str) -> String {
        let ran =
            std::process::Command::new("sh").args(["-ec", script]).current_dir(self.root.path()).output().unwrap();
        assert!(ran.status.success(), "{script}: {}", String::from_utf8_lossy(&ran.stderr));
        String::from_utf8(ran.stdout).unwrap().trim_end().to_owned()
    }
}

fn shell(script: &str) -> Command {
    Command { program: "sh".into(), arguments: vec!["-ec".into(), script.into()] }
}

fn resources(files: &[&FileSpec]) -> Vec<Resource> {
    files.iter().map(|file| Resource::File((*file).clone())).collect()
}

fn states(outcome: &Outcome) -> Vec<ResourceState> {
    outcome.resources.iter().map(|status| status.state).collect()
}

#[track_caller]
fn says(status: &ResourceStatus, state: ResourceState, text: &str) {
    assert!(status.state == state && status.message.as_ref().is_some_and(|said| said.contains(text)), "{status:#?}");
}
