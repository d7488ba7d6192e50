//! The agent's own binary and systemd unit on a node. Those of a package or a coordinator are used, and never changed.

use std::fs::{self, DirBuilder, Permissions};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use muster_shared::durable;

use crate::cli::JOIN_VARIABLE;
use crate::host::executable;
use crate::host::process::Process;
use crate::launcher::{self, contract::OWN_BINARY};
use crate::layout::Layout;

pub const UNIT: &str = "muster-agent.service";
const UNIT_TEXT: &str = include_str!("../../systemd/muster-agent.service");

const BINARY: &str = "/usr/local/bin/muster-agent";
const UNIT_FILE: &str = "/etc/systemd/system/muster-agent.service";
const PACKAGED_BINARY: &str = "/usr/bin/muster-agent";
const PACKAGED_UNIT_FILE: &str = "/usr/lib/systemd/system/muster-agent.service";
const VERSION_TIMEOUT: Duration = Duration::from_secs(20);

/// False in a chroot or a container in which an image is being built.
pub fn has_systemd() -> bool {
    sd_notify::booted().unwrap_or(false)
}

pub fn require_root(command: &str) -> Result<()> {
    ensure!(nix::unistd::geteuid().is_root(), "`muster-agent {command}` needs root; try sudo, or --root DIR");
    Ok(())
}

pub fn systemctl(arguments: &[&str]) -> Result<()> {
    let output = Command::new("systemctl").args(arguments).env_remove(JOIN_VARIABLE).stdin(Stdio::null()).output();
    let output = output.context("cannot run systemctl")?;
    let said = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "`systemctl {}` failed: {}", arguments.join(" "), said.trim());
    Ok(())
}

/// Whether the package's unit is the one in force. A unit in /etc hides it.
pub fn is_packaged(layout: &Layout) -> bool {
    layout.locate(PACKAGED_UNIT_FILE).exists() && !layout.locate(UNIT_FILE).exists()
}

pub fn has_unit(layout: &Layout) -> bool {
    is_packaged(layout) || layout.locate(UNIT_FILE).exists()
}

/// What this machine lacks to start the service.
pub fn missing_file() -> Option<&'static str> {
    let needed: &[_] = if is_packaged(&Layout::new(None)) { &[PACKAGED_BINARY] } else { &[BINARY, UNIT_FILE] };
    needed.iter().copied().find(|path| !Path::new(path).exists())
}

/// Makes this binary the launcher, unless the package provides one.
pub fn place_files(layout: &Layout) -> Result<()> {
    if is_packaged(layout) && runs(&layout.locate(PACKAGED_BINARY)) {
        return Ok(());
    }
    let binary = layout.locate(BINARY);
    if !(is_handed_out(&binary) && runs(&binary)) {
        launcher::bequeath(layout, &binary)?;
        place(&binary, &fs::read(OWN_BINARY).context("cannot read this binary")?, 0o755)?;
        executable::evict(&binary);
    }
    place(&layout.locate(UNIT_FILE), UNIT_TEXT.as_bytes(), 0o644)
}

pub fn remove_unit(layout: &Layout) -> Result<()> {
    Ok(durable::remove(&layout.locate(UNIT_FILE)).map(drop)?)
}

pub fn remove_binary(layout: &Layout) -> Result<()> {
    let binary = layout.locate(BINARY);
    if is_handed_out(&binary) { Ok(()) } else { Ok(durable::remove(&binary).map(drop)?) }
}

/// A coordinator hands out the agent that lies beside it. One that is only linked here has its own elsewhere.
fn is_handed_out(binary: &Path) -> bool {
    fs::symlink_metadata(binary.with_file_name("muster")).is_ok_and(|coordinator| coordinator.is_file())
}

/// A binary that is damaged, or hangs, must not keep a repair over SSH from bringing the node back.
fn runs(binary: &Path) -> bool {
    let said = Process::new(&binary.to_string_lossy(), ["--version"], VERSION_TIMEOUT).run();
    said.is_ok_and(|said| said.lines().any(|line| line.starts_with("muster-agent ")))
}

/// Replaces a file whole, which also works for a binary that is running.
fn place(path: &Path, content: &[u8], mode: u32) -> Result<()> {
    let placed = (|| {
        if !fs::read(path).is_ok_and(|found| found == content) {
            DirBuilder::new().recursive(true).mode(0o755).create(path.parent().unwrap_or(path))?;
            durable::replace(path, content, mode)?;
        }
        fs::set_permissions(path, Permissions::from_mode(mode))
    })();
    placed.with_context(|| format!("cannot write {}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    const WORKS: &str = "#!/bin/sh\necho muster-agent 0.0.1\n";
    const DAMAGED: &str = "#!/bin/sh\nexit 1\n";

    /// Another process writes the files: a child that some test is starting could keep them busy.
    fn machine(files: &[(&str, &str)]) -> (tempfile::TempDir, Layout) {
        let root = tempfile::tempdir().unwrap();
        let layout = Layout::new(Some(root.path().into()));
        for &(path, text) in files {
            let script = r#"mkdir -p "${1%/*}" && printf %s "$2" >"$1" && chmod 755 "$1""#;
            assert!(
                Command::new("sh")
                    .args(["-c", script, "sh"])
                    .arg(layout.locate(path))
                    .arg(text)
                    .status()
                    .unwrap()
                    .success()
            );
        }
        (root, layout)
    }

    fn is_this_binary(path: &Path) -> bool {
        fs::read(path).unwrap() == fs::read(OWN_BINARY).unwrap()
    }

    #[test]
    fn a_packages_files_are_used_and_are_hidden_only_if_its_binary_does_not_run() {
        for (binary, is_used) in [(WORKS, true), (DAMAGED, false)] {
            let (_root, layout) = machine(&[(PACKAGED_BINARY, binary), (PACKAGED_UNIT_FILE, "unit")]);
            place_files(&layout).unwrap();
            assert_eq!((is_packaged(&layout), layout.locate(BINARY).exists()), (is_used, !is_used));

            remove_unit(&layout).and_then(|()| remove_binary(&layout)).unwrap();
            assert!(is_packaged(&layout) && !layout.locate(BINARY).exists());
            assert_eq!(fs::read_to_string(layout.locate(PACKAGED_BINARY)).unwrap(), binary);
        }
    }

    #[test]
    fn the_agent_that_a_coordinator_hands_out_is_neither_replaced_nor_removed_unless_it_is_damaged() {
        let (_root, layout) = machine(&[(BINARY, WORKS), ("/usr/local/bin/muster", "coordinator")]);
        place_files(&layout).and_then(|()| remove_binary(&layout)).unwrap();
        assert!(has_unit(&layout));
        assert_eq!(fs::read_to_string(layout.locate(BINARY)).unwrap(), WORKS);

        let (_root, layout) = machine(&[(BINARY, DAMAGED), ("/usr/local/bin/muster", "coordinator")]);
        place_files(&layout).unwrap();
        assert!(is_this_binary(&layout.locate(BINARY)));
    }
}
