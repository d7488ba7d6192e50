//! Looks at, claims and releases machines through the system's `ssh`. It makes no decisions and stores nothing.

pub(crate) mod connection;
mod diagnosis;
mod key;
mod login;
pub(crate) mod remote;

use std::fs;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use muster_shared::blob::Hash;
use muster_shared::durable::Stored;
use muster_shared::names::{Arch, Name, NodeId};
use muster_shared::token::JoinToken;
use serde::{Deserialize, Serialize};

use connection::Connection;
pub use key::MaintenanceKey;
pub use login::{HostKeys, Jump, Login};
use remote::{Answer, Errand};

/// What a claimed machine carries. A fleet is identified by its first `ca`; its name is there for people.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Marker {
    pub fleet: Name,
    pub ca: Hash,
    pub node: NodeId,
}

impl Stored for Marker {
    const FORMAT: u32 = 1;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AgentState {
    /// Its binary or its unit is not there.
    Missing,
    Dead,
    Running,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Inspection {
    /// The keys that this login trusted, to be pinned by the caller.
    pub host_keys: HostKeys,
    pub marker: Option<Marker>,
    pub has_identity: bool,
    pub agent: AgentState,
    pub arch: Arch,
    pub hostname: String,
}

/// Each message is one line, fit for a terminal. The caller adds which machine it is about.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum SshError {
    #[error("unreachable: {0}")]
    Unreachable(String),
    #[error("host key changed: {0}")]
    HostKeyChanged(String),
    #[error("login denied: {0}")]
    Denied(String),
    #[error("its marker /etc/muster/claim.json cannot be read: {0}; repair it, or delete it if the machine is free")]
    MarkerUnreadable(String),
    /// The call left nothing on the machine.
    #[error("claimed by fleet {} as node {}; release it there first", .0.fleet, .0.node)]
    Taken(Marker),
    /// The call left nothing on the machine.
    #[error("the agent cannot run there: {0}")]
    CannotRun(String),
    #[error("{0}")]
    Failed(String),
}

pub struct Ssh {
    scratch: PathBuf,
    key: MaintenanceKey,
}

impl Ssh {
    /// `scratch` holds private keys while a login lasts. Those that a killed coordinator left there are deleted.
    pub fn new(scratch: PathBuf, key: MaintenanceKey) -> anyhow::Result<Self> {
        let prepare = || {
            fs::DirBuilder::new().recursive(true).mode(0o700).create(&scratch)?;
            for entry in fs::read_dir(&scratch)? {
                let entry = entry?;
                if entry.file_name().to_string_lossy().starts_with(connection::DIRECTORY_PREFIX) {
                    fs::remove_dir_all(entry.path())?;
                }
            }
            std::io::Result::Ok(())
        };
        prepare().with_context(|| format!("cannot prepare {}", scratch.display()))?;
        Ok(Self { scratch, key })
    }

    /// Changes nothing on the machine.
    pub async fn inspect(&self, login: &Login) -> Result<Inspection, SshError> {
        let connection = Connection::prepare(&self.scratch, &self.key, login)?;
        let answer = Errand::inspect().run(&connection).await?;
        answer.expect_done()?;
        Ok(Inspection {
            host_keys: connection.host_keys()?,
            marker: answer.marker()?,
            has_identity: answer.text("identity") == "yes",
            agent: match answer.text("agent").as_str() {
                "running" => AgentState::Running,
                "dead" => AgentState::Dead,
                _ => AgentState::Missing,
            },
            arch: answer.arch()?,
            hostname: answer.text("hostname"),
        })
    }

    /// Claims the machine and returns once its agent has joined. Safe to repeat, and a repeat repairs the agent.
    pub async fn install(
        &self,
        login: &Login,
        marker: &Marker,
        agent: &Path,
        token: &JoinToken,
    ) -> Result<(), SshError> {
        let connection = Connection::prepare(&self.scratch, &self.key, login)?;
        let errand = Errand::install(login, &self.key, token).uploading(agent);
        run_as_owner(&connection, errand, marker).await?.expect_done()
    }

    /// Undoes [`Self::install`]. `agent` is uploaded only if the installed one is gone. Safe to repeat.
    pub async fn release(
        &self,
        login: &Login,
        marker: &Marker,
        agent: Option<&Path>,
        keep_files: bool,
    ) -> Result<(), SshError> {
        let connection = Connection::prepare(&self.scratch, &self.key, login)?;
        let errand = || Errand::release(login, &self.key, keep_files);
        let answer = run_as_owner(&connection, errand(), marker).await?;
        match agent {
            Some(agent) if answer.needs_agent() => run_as_owner(&connection, errand().uploading(agent), marker).await?,
            _ => answer,
        }
        .expect_done()
    }
}

/// Runs an errand on a machine that carries this marker or none.
///
/// The machine only compares bytes. Whether other bytes mean the same claim, as they do after the fleet was renamed,
/// is judged here.
async fn run_as_owner(connection: &Connection<'_>, errand: Errand<'_>, ours: &Marker) -> Result<Answer, SshError> {
    let mut bytes = ours.to_json().map_err(|error| SshError::Failed(format!("cannot write the marker: {error}")))?;
    bytes.push(b'\n');
    let errand = errand.expecting_marker(&bytes);
    let answer = errand.run(connection).await?;
    match answer.marker()? {
        Some(found) if (found.ca, &found.node) == (ours.ca, &ours.node) => {
            errand.expecting_marker(answer.bytes("marker")).run(connection).await
        }
        Some(found) => Err(SshError::Taken(found)),
        None => Ok(answer),
    }
}
