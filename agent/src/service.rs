//! The agent's own binary and systemd unit on a node.

use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::cli::JOIN_VARIABLE;

pub const BINARY: &str = "/usr/local/bin/muster-agent";
pub const UNIT: &str = "muster-agent.service";
pub const UNIT_FILE: &str = "/etc/systemd/system/muster-agent.service";
pub const UNIT_TEXT: &str = include_str!("../../systemd/muster-agent.service");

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
