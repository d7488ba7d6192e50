//! The binaries under test, and other commits made from them.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, LazyLock};

use muster_shared::stamp::{self, Stamp};
use tempfile::TempDir;

use crate::command::{run, run_with_input};

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// A binary of this workspace, from the target directory of the running test.
#[track_caller]
pub fn built(name: &str) -> PathBuf {
    up_to_date(profile_directory().join(name), "run `cargo build --workspace --bins` first, as scripts/test does")
}

fn profile_directory() -> PathBuf {
    let test = std::env::current_exe().unwrap();
    test.ancestors().skip(1).find(|directory| !directory.ends_with("deps")).unwrap().to_owned()
}

/// `cargo test --test NAME` does not rebuild other packages' binaries, and a pass with old ones proves nothing.
#[track_caller]
fn up_to_date(binary: PathBuf, remedy: &str) -> PathBuf {
    assert!(binary.exists(), "{} is missing; {remedy}", binary.display());
    let modified = |path: &Path| fs::metadata(path).and_then(|metadata| metadata.modified()).ok();
    let sources = fs::read_to_string(binary.with_extension("d")).unwrap_or_default();
    let mut sources = sources.split_whitespace().filter(|path| path.contains("/src/"));
    if let Some(source) = sources.find(|source| modified(Path::new(source)) > modified(&binary)) {
        panic!("{} is older than {source}; {remedy}", binary.display());
    }
    binary
}

/// A `muster` and a `muster-agent` side by side, as they are installed.
#[derive(Clone)]
pub struct Build {
    directory: PathBuf,
    commit: String,
    _copies: Option<Arc<TempDir>>,
}

impl Build {
    /// What cargo has built.
    pub fn current() -> Self {
        static CURRENT: LazyLock<String> = LazyLock::new(|| {
            built("muster");
            stamp_of(&built("muster-agent")).0.commit.to_string()
        });
        let directory = built("muster").parent().unwrap().to_owned();
        Self { directory, commit: CURRENT.clone(), _copies: None }
    }

    /// The current code as another commit.
    pub fn of_commit(commit: &str) -> Self {
        let build = Self::with_agent(&Self::current().agent());
        for binary in [build.coordinator(), build.agent()] {
            overwrite_commit(&binary, commit);
        }
        Self { commit: commit.to_owned(), ..build }
    }

    /// The static agent as it is released, which scripts/test builds as the commits `first` and `second`.
    #[track_caller]
    pub fn release(commit: &str) -> Self {
        let agent = profile_directory().with_file_name("releases").join(commit);
        Self::with_agent(&up_to_date(agent, "`scripts/test lab` builds it"))
    }

    /// Both programs as `scripts/mixed-versions` has had cargo install them from another commit.
    #[track_caller]
    pub fn other() -> Self {
        let directory = std::env::var_os("MUSTER_OTHER_BUILD");
        let directory = PathBuf::from(directory.expect("there is no other build; run `scripts/mixed-versions COMMIT`"));
        let commit = stamp_of(&directory.join("muster-agent")).0.commit.to_string();
        assert_ne!(commit, Self::current().commit, "both builds have one stamp; build with MUSTER_COMMIT=dev");
        Self { directory, commit, _copies: None }
    }

    /// A copy of this agent, beside the current coordinator stamped with the agent's commit. Any user can run both.
    pub fn with_agent(agent: &Path) -> Self {
        let commit = stamp_of(agent).0.commit.to_string();
        let build = Self::copy_of(&Self::current().coordinator(), agent, &commit);
        if commit != Self::current().commit {
            overwrite_commit(&build.coordinator(), &commit);
        }
        build
    }

    /// This build, where any user can run it. A target directory often lies in a private home.
    pub(crate) fn for_any_user(&self) -> Self {
        match self._copies {
            Some(_) => self.clone(),
            None => Self::copy_of(&self.coordinator(), &self.agent(), &self.commit),
        }
    }

    fn copy_of(coordinator: &Path, agent: &Path, commit: &str) -> Self {
        let copies = open_directory("muster-build-");
        let directory = copies.path().to_owned();
        copy_executable(coordinator, &directory.join("muster"));
        copy_executable(agent, &directory.join("muster-agent"));
        Self { directory, commit: commit.to_owned(), _copies: Some(Arc::new(copies)) }
    }

    pub fn coordinator(&self) -> PathBuf {
        self.directory.join("muster")
    }

    pub fn agent(&self) -> PathBuf {
        self.directory.join("muster-agent")
    }

    pub fn commit(&self) -> &str {
        &self.commit
    }
}

/// A temporary directory that any user can enter.
pub(crate) fn open_directory(prefix: &str) -> TempDir {
    let directory = tempfile::Builder::new().prefix(prefix).tempdir().unwrap();
    fs::set_permissions(directory.path(), fs::Permissions::from_mode(0o755)).unwrap();
    directory
}

/// Use this, never `fs::copy`, for a file that will be run.
///
/// A file that is open for writing cannot be run, and a fork by another test's thread would keep it open. So
/// executables are written only by child processes.
pub fn copy_executable(from: &Path, to: &Path) {
    run(Command::new("install").args(["-D", "-m", "755"]).args([from, to])).ok();
}

/// Copies one of Muster's binaries, and gives the copy another commit.
pub fn restamp(from: &Path, to: &Path, commit: &str) {
    copy_executable(from, to);
    overwrite_commit(to, commit);
}

fn overwrite_commit(binary: &Path, commit: &str) {
    let (old, offset) = stamp_of(binary);
    let new = stamp::encode([&old.program, commit, &old.version, old.arch.as_str()]);
    let place = [format!("of={}", binary.display()), format!("seek={offset}")];
    run_with_input(Command::new("dd").args(place).args(["oflag=seek_bytes", "conv=notrunc"]), new).ok();
}

fn stamp_of(binary: &Path) -> (Stamp, usize) {
    let bytes = fs::read(binary).unwrap_or_else(|error| panic!("cannot read {}: {error}", binary.display()));
    let found = Stamp::find(&bytes);
    let (stamp, place) = found.unwrap_or_else(|error| panic!("cannot use {}: {error}", binary.display()));
    (stamp, place.start)
}
