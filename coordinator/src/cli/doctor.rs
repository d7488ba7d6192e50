//! `muster doctor`.

use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use muster_shared::checkup::Checkup;
use muster_shared::stamp::Stamp;
use tokio::time::timeout;

use super::client::{Client, is_remote};
use super::output;
use crate::api::views::{CoordinatorView, StatusView};
use crate::daemon::sockets::{self, DEFAULT_STATE_DIR};
use crate::doctor::{directory, fleet};
use crate::store::Location;

const PATIENCE: Duration = Duration::from_secs(20);

pub async fn run(state_dir: Option<&Path>, location: &Location, stamp: &Stamp, json: bool) -> Result<ExitCode> {
    let mut checkup = Checkup::default();
    let reach = async {
        let client = Client::new(state_dir)?;
        let status: StatusView =
            timeout(PATIENCE, client.get(&["status"])).await.context("the coordinator does not answer")??;
        anyhow::Ok((client, status.coordinator))
    };
    match reach.await {
        Ok((client, coordinator)) => {
            if !is_remote() {
                directory::check_socket(&mut checkup, &sockets::admin_socket(state_dir));
            }
            check_version(&mut checkup, &coordinator, stamp);
            match client.get::<Checkup>(&["doctor"]).await {
                Ok(found) => checkup.0.extend(found.0),
                Err(error) if is_remote() => return Err(error),
                Err(error) => {
                    checkup.fault("coordinator", &format!("{error:#}"), "see its log: `journalctl -u muster`")
                }
            }
        }
        // This machine's state directory says nothing about that coordinator.
        Err(error) if is_remote() => return Err(error),
        Err(error) => examine_at_rest(&mut checkup, state_dir, location, &format!("{error:#}"))?,
    }
    output::show(json, &checkup, |checkup| output::say(checkup))?;
    Ok(ExitCode::from(u8::from(checkup.has_fault())))
}

fn check_version(checkup: &mut Checkup, running: &CoordinatorView, own: &Stamp) {
    let message = format!("the coordinator runs {} of commit {}", running.version, running.commit.short());
    if running.commit == own.commit {
        return checkup.ok("version", &message);
    }
    let message = format!("{message}, and this command is of commit {}", own.commit.short());
    checkup.warn("version", &message, "if Muster was upgraded, `systemctl restart muster`");
}

fn examine_at_rest(checkup: &mut Checkup, state_dir: Option<&Path>, location: &Location, why: &str) -> Result<()> {
    let path = std::path::absolute(state_dir.unwrap_or(Path::new(DEFAULT_STATE_DIR)))?;
    let (why, next) = why.split_once("\nnext:").unwrap_or((why, "see its log: `journalctl -u muster`"));
    let is_running = directory::is_locked(&path);
    let next = match is_running {
        true => "a coordinator has the state directory; give --state-dir exactly if it was given one, or restart it",
        false => next.trim(),
    };
    checkup.fault("socket", why, next);
    crate::backup::act_as_owner_of(&path)?;
    if directory::check(checkup, &path)
        && !is_running
        && let Some(records) = directory::records_at_rest(checkup, &path, location)
        && let Some(world) = directory::check_contents(checkup, &path, records)
    {
        fleet::check_records(checkup, &world);
    }
    Ok(())
}
