//! `muster exec` and `muster node logs`.

use std::process::ExitCode;

use anyhow::Result;
use clap::Args;

use super::client::Client;

#[derive(Args)]
pub struct Exec {}

#[derive(Args)]
pub struct Logs {}

pub async fn exec(_client: &Client, _exec: Exec, _json: bool) -> Result<ExitCode> {
    anyhow::bail!("not written yet")
}

pub async fn logs(_client: &Client, _logs: Logs, _json: bool) -> Result<()> {
    anyhow::bail!("not written yet")
}
