//! The agent's own binary and systemd unit on a node. Those of a package or a coordinator are used, and never changed.

use std::fs::{self, DirBuilder, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use muster_shared::durable;

use crate::cli::JOIN_VARIABLE;
use crate::launcher::contract::OWN_BINARY;
use crate::layout::Layout;

pub const UNIT: &str = "muster-agent.service";
const UNIT_TEXT: &str = include_str!("../../systemd/muster-agent.service");

const BINARY: &str = "/usr/local/bin/muster-agent";
const UNIT_FILE: &str = "/etc/systemd/system/muster-agent.service";
const PACKAGED_BINARY: &str = "/usr/bin/muster-agent";
const PACKAGED_UNIT_FILE: &str = "/usr/lib/systemd/system/muster-agent.service";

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
        place(&binary, &fs::read(OWN_BINARY).context("cannot read this binary")?, 0o755)?;
    }
    place(&layout.locate(UNIT_FILE), UNIT_TEXT.as_bytes(), 0o644)
}

pub fn remove_unit(layout: &Layout) -> Result<()> {
    remove(&layout.locate(UNIT_FILE))
}

pub fn remove_binary(layout: &Layout) -> Result<()> {
    let binary = layout.locate(BINARY);
    if is_handed_out(&binary) { Ok(()) } else { remove(&binary) }
}

/// A coordinator hands out the agent that lies beside it. One that is only linked here has its own elsewhere.
fn is_handed_out(binary: &Path) -> bool {
    fs::symlink_metadata(binary.with_file_name("muster")).is_ok_and(|coordinator| coordinator.is_file())
}

/// A damaged binary must not keep a repair over SSH from bringing the node back.
fn runs(binary: &Path) -> bool {
    let output = Command::new(binary).arg("--version").env_remove(JOIN_VARIABLE).stdin(Stdio::null()).output();
    output.is_ok_and(|output| output.stdout.starts_with(b"muster-agent "))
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

fn remove(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed.with_context(|| format!("cannot remove {}", path.display())),
    }
}
