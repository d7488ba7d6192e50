//! `muster-agent uninstall`. It needs no running agent, and each step is safe to repeat.

use std::path::Path;
use std::sync::Arc;
use std::{fs, io};

use anyhow::{Context, Result, anyhow, ensure};
use muster_shared::report::ResourceState;
use tokio::sync::watch;

use crate::blobs::Blobs;
use crate::daemon;
use crate::layout::{Layout, STATE_DIR};
use crate::lock::Lock;
use crate::membership::{Application, Departure, Identity};
use crate::reconcile::{self, Mode, Outcome, Target};
use crate::record::Record;
use crate::service::{self, UNIT, systemctl};
use crate::steward::Mandate;

/// Gives what to tell the user.
pub fn uninstall(layout: &Layout, keep_files: bool) -> Result<String> {
    let has_service = !layout.is_confined() && service::has_unit(layout);
    if !layout.is_confined() {
        service::require_root("uninstall")?;
    }
    if has_service {
        if service::has_systemd() {
            systemctl(&["stop", UNIT])?;
        }
        systemctl(&["disable", "--quiet", UNIT])?;
    }

    // The operator may have said so when removing the node, and the agent not have got to it.
    let keep_files = keep_files || Departure::read(layout).ok().flatten().is_some_and(|departure| departure.keep_files);
    let state = layout.locate(STATE_DIR);
    if state.try_exists().with_context(|| format!("cannot look at {}", state.display()))? {
        let _alone = (Lock::launcher(layout)?, Lock::agent(layout)?);
        match daemon::block_on(release(layout, if keep_files { Mode::LetGo } else { Mode::Enforce })) {
            // Letting go changes nothing on the machine, so damaged records need not stand in its way.
            Err(_) if keep_files => {}
            released => released.context(
                "the agent is stopped, and not removed; mend this and repeat, or leave things as they are with --keep-files",
            )?,
        }
        // First, so that an uninstall which is cut off leaves nothing that could enforce or join again.
        for name in [Mandate::FILE, Application::FILE, Identity::FILE] {
            layout.forget(name)?;
        }
        remove_state(&state).with_context(|| format!("cannot remove {}", state.display()))?;
    }

    service::remove_unit(layout)?;
    if has_service && service::has_systemd() {
        systemctl(&["daemon-reload"])?;
        // It fails for a unit that had not failed.
        let _ = systemctl(&["reset-failed", UNIT]);
    }
    // Last, so that an uninstall which is cut off can be repeated.
    service::remove_binary(layout)?;
    let files = if keep_files { " Managed files stay as they are." } else { "" };
    let package = if service::is_packaged(layout) { " `apt purge muster-agent` removes the package." } else { "" };
    Ok(format!("Uninstalled.{files}{package}"))
}

/// Has the reconciler give up all that it owns.
async fn release(layout: &Layout, mode: Mode) -> Result<()> {
    let nothing = Target { serial: 1, resources: Arc::default(), unconfirmed: Default::default(), mode, retry: true };
    let (_targets, aimed) = watch::channel(Some(nothing));
    let (reconciled, mut outcomes) = watch::channel(Outcome::default());
    let outcome = tokio::select! {
        biased;
        ended = reconcile::run(layout.clone(), Blobs::open(layout)?, aimed, reconciled) => {
            return ended.and(Err(anyhow!("the reconciler has ended")));
        }
        verdict = outcomes.wait_for(|outcome| outcome.serial == 1 && outcome.busy.is_none()) => verdict?.clone(),
    };
    let left = outcome.resources.iter().filter(|resource| resource.state != ResourceState::Converged);
    let left: Vec<_> =
        left.map(|left| format!("{}: {}", left.key, left.message.as_deref().unwrap_or("not undone"))).collect();
    ensure!(left.is_empty(), "cannot undo {}", left.join("; "));
    Ok(())
}

/// The directory may be a mount point, which can only be emptied.
fn remove_state(directory: &Path) -> io::Result<()> {
    match fs::remove_dir_all(directory) {
        Err(error) if error.kind() == io::ErrorKind::ResourceBusy && fs::read_dir(directory)?.next().is_none() => {
            Ok(())
        }
        removed => removed,
    }
}
