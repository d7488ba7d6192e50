//! Keeps the value of one `[[exports]]` entry fresh.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use muster_shared::desired::Command;
use muster_shared::exports::{ExportSource, ExportSpec, MAX_VALUE};
use muster_shared::report::ResourceState;
use muster_shared::text::one_line;
use nix::fcntl::readlinkat;
use nix::unistd::geteuid;
use tokio::sync::Notify;
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::{sleep, timeout};

use crate::capture::{self, Keep};
use crate::host::lock;
use crate::host::place::{OnlyLook, Place, path_of};
use crate::layout::Layout;
use crate::reconcile::Watcher;

const TIMEOUT: Duration = Duration::from_secs(30);
const MIN_INTERVAL: Duration = Duration::from_millis(100);
/// After a failure, or where the kernel has refused to watch a file.
const RETRY: Duration = Duration::from_secs(10);
/// Lets a writer finish the several steps in which it saves a file.
const DEBOUNCE: Duration = Duration::from_millis(10);
const MAX_LINKS: usize = 16;
/// Enough for the longest value, its newline, and a byte that shows it to be longer.
pub const MOST_READ: usize = MAX_VALUE + 2;

#[derive(Default)]
struct Findings {
    /// Counts the calls for a new reading.
    asked: u64,
    /// How many of them came before the last reading began, and its result. `Ok(None)`: there is no such file.
    last: Option<(u64, Result<Option<String>, String>)>,
    is_news: bool,
}

pub struct Source {
    pub spec: ExportSpec,
    /// The coordinator could not render the entry, and the reconciler reports that.
    pub is_held: bool,
    /// It was started for a target that has not been applied yet.
    pub is_new: bool,
    findings: Arc<Mutex<Findings>>,
    stirred: Arc<Notify>,
    task: JoinHandle<()>,
}

impl Drop for Source {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Source {
    pub fn start(spec: ExportSpec, layout: Layout, watcher: Option<Arc<Watcher>>, news: Arc<Notify>) -> Self {
        let (findings, stirred) = (Arc::<Mutex<Findings>>::default(), Arc::<Notify>::default());
        let task = tokio::spawn(repeat(spec.clone(), layout, watcher, (findings.clone(), stirred.clone()), news));
        Self { spec, is_held: false, is_new: true, findings, stirred, task }
    }

    pub fn is_file(&self) -> bool {
        matches!(self.spec.source, ExportSource::File(_))
    }

    pub fn has_failed(&self) -> bool {
        matches!(lock(&self.findings).last, Some((_, Err(_))))
    }

    /// Has it read again.
    pub fn stir(&self) {
        self.stirred.notify_one();
    }

    /// The same, and what has been read so far is no longer fresh.
    pub fn refresh(&self) {
        lock(&self.findings).asked += 1;
        self.stir();
    }

    /// Whether the last reading is fresh, and its value unless it failed or has been taken.
    pub fn take_news(&self) -> (bool, Option<Option<String>>) {
        let mut findings = lock(&self.findings);
        let is_news = std::mem::take(&mut findings.is_news);
        let Some((asked, result)) = &findings.last else { return (false, None) };
        (*asked == findings.asked, result.as_ref().ok().filter(|_| is_news).cloned())
    }

    pub fn state(&self) -> (ResourceState, Option<String>) {
        match &lock(&self.findings).last {
            None => (ResourceState::Pending, None),
            Some((_, Ok(Some(_)))) => (ResourceState::Converged, None),
            Some((_, Ok(None))) => (ResourceState::Converged, Some("there is no such file, so no record".to_owned())),
            Some((_, Err(why))) => (ResourceState::Failed, Some(format!("{why}; any earlier value stands"))),
        }
    }
}

async fn repeat(
    spec: ExportSpec,
    layout: Layout,
    watcher: Option<Arc<Watcher>>,
    (findings, stirred): (Arc<Mutex<Findings>>, Arc<Notify>),
    news: Arc<Notify>,
) {
    let mut stuck = None;
    loop {
        let asked = lock(&findings).asked;
        let (value, mut interval) = match &spec.source {
            ExportSource::Value(value) => (Ok(Some(value.clone())), Duration::MAX),
            ExportSource::Command { command, interval } => (output(command, &layout).await.map(Some), *interval),
            ExportSource::File(path) => {
                let (layout, watcher, key, path) =
                    (layout.clone(), watcher.clone(), spec.key(), PathBuf::from(path.as_str()));
                // A read that hangs on a dead mount is waited for again, not joined by another thread.
                let mut reading = stuck.take().unwrap_or_else(|| {
                    spawn_blocking(move || {
                        let watch = |path: &Path| watcher.iter().for_each(|watcher| watcher.watch(&layout, &key, path));
                        content(&layout, &path, watch).with_context(|| format!("cannot read {}", path.display()))
                    })
                });
                let value = match timeout(TIMEOUT, &mut reading).await {
                    Ok(read) => read.unwrap_or_else(|error| Err(error.into())),
                    Err(_) => {
                        stuck = Some(reading);
                        Err(anyhow!("its file system does not answer"))
                    }
                };
                (value, Duration::MAX)
            }
        };
        let checked = |value: String| spec.record(value.clone()).check().map(|()| value);
        let value = value.map_err(|error| format!("{error:#}")).and_then(|value| value.map(checked).transpose());
        if value.is_err() || watcher.as_ref().is_some_and(|watcher| watcher.is_blind()) {
            interval = interval.min(RETRY);
        }
        {
            let (mut findings, last) = (lock(&findings), Some((asked, value)));
            if findings.last != last {
                (findings.last, findings.is_news) = (last, true);
                news.notify_one();
            }
        }
        if timeout(interval.max(MIN_INTERVAL), stirred.notified()).await.is_ok() {
            sleep(DEBOUNCE).await;
        }
    }
}

async fn output(command: &Command, layout: &Layout) -> Result<String> {
    let result = capture::run(command, layout, TIMEOUT, Keep::First(MOST_READ)).await;
    let ending = match (result.failure, result.exit_code) {
        (None, Some(0)) => return value_of(result.stdout),
        (Some(failure), _) => failure,
        (None, code) => format!("{} exited with status {}", command.program, code.unwrap_or_default()),
    };
    match one_line(&String::from_utf8_lossy(&result.stderr)) {
        said if said.is_empty() => bail!(ending),
        said => bail!("{ending}: {said}"),
    }
}

/// `None` if there is no such file. Each path is watched before it is looked at, so that no change is missed.
fn content(layout: &Layout, path: &Path, watch: impl Fn(&Path)) -> Result<Option<String>> {
    let mut path = path.to_owned();
    for _ in 0..MAX_LINKS {
        watch(&path);
        let Some(place) = Place::find(layout, &path, &OnlyLook)? else { return Ok(None) };
        let Some(entry) = place.entry()? else { return Ok(None) };
        let metadata = entry.metadata()?;
        if !metadata.is_symlink() {
            ensure!(metadata.is_file(), "it is not a regular file");
            let mut bytes = Vec::new();
            File::open(path_of(&entry))?.take(MOST_READ as u64).read_to_end(&mut bytes)?;
            return text_of(bytes).map(Some);
        }
        // Or any user who can write there could have root publish any file.
        ensure!([0, geteuid().as_raw()].contains(&metadata.uid()), "it is a symlink of an unprivileged user");
        path = place.parent.join(readlinkat(&entry, "")?);
    }
    bail!("it is part of a loop of symlinks")
}

/// Drops the newline that ends the last line.
pub fn value_of(mut bytes: Vec<u8>) -> Result<String> {
    bytes.pop_if(|last| *last == b'\n');
    text_of(bytes)
}

fn text_of(bytes: Vec<u8>) -> Result<String> {
    ensure!(bytes.len() <= MAX_VALUE, "the value of an export can have {MAX_VALUE} bytes, and this has more");
    String::from_utf8(bytes).ok().context("the value of an export must be UTF-8 text")
}
