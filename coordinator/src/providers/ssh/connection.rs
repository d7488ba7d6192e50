//! Runs `ssh` for one login.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use muster_shared::text::roughly;
use tempfile::TempDir;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::process::Command;

use super::login::checked_host_key;
use super::{HostKeys, Login, MaintenanceKey, SshError, key};

pub const DIRECTORY_PREFIX: &str = "login-";
/// How much of the end of a machine's output is kept.
const MAX_OUTPUT: usize = 64 << 10;
/// The status by which `ssh` reports a failure of its own.
const SSH_FAILED: i32 = 255;

/// The files that `ssh` needs for one machine. Dropping this deletes the private keys among them.
pub struct Connection<'a> {
    pub login: &'a Login,
    directory: TempDir,
}

pub struct Output {
    pub stdout: String,
    pub stderr: String,
}

impl<'a> Connection<'a> {
    pub fn prepare(scratch: &Path, maintenance: &MaintenanceKey, login: &'a Login) -> Result<Self, SshError> {
        let mut files = vec![
            ("config".to_owned(), login.ssh_config().map_err(SshError::Failed)?),
            ("maintenance-key".to_owned(), key::tidy(&maintenance.private)),
        ];
        files.extend(login.bootstrap_key.as_deref().map(|text| ("bootstrap-key".to_owned(), key::tidy(text))));
        for (hop, pinned) in [("machine", &login.host_keys.machine), ("jump", &login.host_keys.jump)] {
            let pinned = pinned.as_deref().map(checked_host_key).transpose().map_err(SshError::Failed)?;
            files.push((format!("{hop}.known"), pinned.map(|key| format!("{hop} {key}\n")).unwrap_or_default()));
        }
        let write = || {
            let private = fs::Permissions::from_mode(0o700);
            let directory =
                tempfile::Builder::new().prefix(DIRECTORY_PREFIX).permissions(private).tempdir_in(scratch)?;
            for (name, text) in &files {
                let path = directory.path().join(name);
                File::options().write(true).create_new(true).mode(0o600).open(path)?.write_all(text.as_bytes())?;
            }
            io::Result::Ok(Self { login, directory })
        };
        write().map_err(|error| SshError::Failed(format!("cannot write to {}: {error}", scratch.display())))
    }

    /// The keys that were given, or accepted by the last [`Self::run`].
    pub fn host_keys(&self) -> Result<HostKeys, SshError> {
        let known = |hop: &str| {
            let key = self.read(&format!("{hop}.known")).strip_prefix(hop).and_then(|key| checked_host_key(key).ok());
            key.ok_or_else(|| SshError::Failed("ssh did not record the host key; is the disk full?".to_owned()))
        };
        let jump = self.login.jump.as_ref().map(|_| known("jump")).transpose()?;
        Ok(HostKeys { machine: Some(known("machine")?), jump })
    }

    /// Hands `command` to the user's login shell. A command that fails is not an error here.
    pub async fn run(
        &self,
        command: &str,
        mut input: impl AsyncRead + Unpin,
        limit: Duration,
    ) -> Result<Output, SshError> {
        for log in ["machine.log", "jump.log"] {
            let _ = fs::remove_file(self.directory.path().join(log));
        }
        // With -E, what ssh itself says stays apart from banners and from whatever else the machine prints.
        let mut ssh = self.program("ssh");
        ssh.args(["-F", "config", "-E", "machine.log", "machine", command]);
        ssh.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = ssh.spawn().map_err(|error| {
            SshError::Failed(format!("cannot run ssh: {error}; the coordinator needs the OpenSSH client"))
        })?;
        let (stdin, stdout, stderr) = (child.stdin.take(), child.stdout.take(), child.stderr.take());
        let feed = async {
            // A machine that refuses early stops reading, and one that got too little says so.
            if let Some(mut stdin) = stdin {
                let _ = tokio::io::copy(&mut input, &mut stdin).await;
            }
        };
        let finished = async { tokio::join!(feed, tail(stdout), tail(stderr), child.wait()) };
        let ((), stdout, stderr, status) = tokio::time::timeout(limit, finished)
            .await
            .map_err(|_| SshError::Unreachable(format!("it did not finish within {}", roughly(limit))))?;
        match status.map_err(|error| SshError::Failed(format!("cannot wait for ssh: {error}")))?.code() {
            Some(SSH_FAILED) | None => Err(self.diagnose(&stderr).await),
            Some(_) => Ok(Output { stdout, stderr }),
        }
    }

    pub fn program(&self, name: &str) -> Command {
        let mut command = Command::new(name);
        // ssh starts the jump through $SHELL, which for a service account is nologin.
        command.env_clear().env("SHELL", "/bin/sh").envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        command.current_dir(self.directory.path()).stdin(Stdio::null()).kill_on_drop(true);
        command
    }

    pub fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.directory.path().join(name)).unwrap_or_default()).into_owned()
    }
}

/// Reads to the end in bounded memory.
async fn tail(stream: Option<impl AsyncRead + Unpin>) -> String {
    let mut kept = Vec::new();
    if let Some(mut stream) = stream {
        while stream.read_buf(&mut kept).await.is_ok_and(|count| count > 0) {
            kept.drain(..kept.len().saturating_sub(MAX_OUTPUT));
        }
    }
    String::from_utf8_lossy(&kept).into_owned()
}
