//! `muster-agent install`. Each step is safe to repeat.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};
use muster_shared::text::roughly;
use muster_shared::token::JoinToken;

use crate::cli::WrongUsage;
use crate::control::{self, Ask};
use crate::layout::Layout;
use crate::link::channel::Dialer;
use crate::link::join;
use crate::lock::Lock;
use crate::membership::{self, Application, Departure, Identity, Rejection};
use crate::record::Record;
use crate::service::{self, UNIT, systemctl};
use crate::{daemon, facts};

const POLL: Duration = Duration::from_millis(50);

/// Gives what to tell the user.
pub fn install(
    layout: &Layout,
    token: Option<&JoinToken>,
    defer_join: bool,
    new_identity: bool,
    patience: Duration,
) -> Result<String> {
    if !layout.is_confined() {
        service::require_root("install")?;
        ensure!(defer_join || service::has_systemd(), "systemd is not running here; in an image, add --defer-join");
    }
    if new_identity && token.is_none() {
        return Err(WrongUsage(
            "a new identity needs a token: give one with --join, --join-file or MUSTER_JOIN".into(),
        )
        .into());
    }
    let is_member = Identity::read(layout)?.is_some();
    if token.is_none() && !is_member && Application::read(layout)?.is_none() {
        let usage = "this machine has not joined a fleet: give a token with --join, --join-file or MUSTER_JOIN";
        return Err(WrongUsage(usage.to_owned()).into());
    }
    ensure!(
        !(defer_join && is_member),
        "this machine has an identity already, which every copy of its image would share; \
         run `muster-agent uninstall` first"
    );
    layout.prepare()?;
    match token {
        Some(token) if new_identity => membership::offer_for_new_identity(layout, token)?,
        Some(token) => membership::offer(layout, token)?,
        None => drop(layout.forget(Rejection::FILE)?),
    }
    service::place_files(layout)?;
    if !layout.is_confined() {
        systemctl(&["enable", "--quiet", UNIT])?;
    }
    if defer_join {
        return Ok("Installed. The machine makes its key and joins when the service first starts.".to_owned());
    }

    let patience = patience.min(Duration::from_secs(86_400));
    if !layout.is_confined() {
        // An agent that is refused at once ends the service, and then the reason is worth more than systemd's.
        systemctl(&["restart", UNIT]).or_else(|error| check_rejection(layout).and(Err(error)))?;
    } else if control::ask(layout, Ask::Reload)?.is_none() {
        let _alone = Lock::launcher(layout)?;
        daemon::block_on(join_directly(layout, patience))?;
        let root = layout.root().display();
        return Ok(format!("Installed under {root}, with no service. Start it with `muster-agent run --root {root}`."));
    }
    await_link(layout, patience)
}

fn check_rejection(layout: &Layout) -> Result<()> {
    Rejection::read(layout)?
        .map_or(Ok(()), |rejection| bail!("the coordinator refused the join token: {}", rejection.reason))
}

/// Under `--root` nothing starts the agent, so the installer presents the token itself.
async fn join_directly(layout: &Layout, patience: Duration) -> Result<()> {
    // Letting go of the last fleet comes first, and takes the agent.
    if Departure::read(layout)?.is_some_and(|departure| !departure.complete) {
        return Ok(());
    }
    let (mut dialer, deadline) = (Dialer::default(), Instant::now() + patience);
    while let Some(application) = Application::read(layout)? {
        match join::apply(layout, &mut dialer, application, facts::facts(layout, &[]).hostname).await {
            Err(error) if error.is::<join::Dismissed>() => return Ok(()),
            Err(error) if Instant::now() >= deadline => return Err(error),
            Err(_) => tokio::time::sleep(Duration::from_secs(1)).await,
            Ok(()) => {}
        }
    }
    check_rejection(layout)
}

fn await_link(layout: &Layout, patience: Duration) -> Result<String> {
    let deadline = Instant::now() + patience;
    let mut cause = format!("the agent is not running; see `journalctl -u {UNIT}`");
    loop {
        let is_spent = Application::read(layout)?.is_none();
        check_rejection(layout)?;
        if let Some(answer) = control::ask(layout, Ask::Status)? {
            let text = |field: &str| answer.json[field].as_str().unwrap_or("?").to_owned();
            if is_spent && answer.json["connected"] == true {
                return Ok(format!("Installed, and {} as {} of fleet {}.", text("link"), text("name"), text("fleet")));
            }
            cause = text("link");
        }
        if is_spent && Identity::read(layout)?.is_none() {
            check_rejection(layout)?;
            bail!(membership::why_idle(layout));
        }
        if Instant::now() >= deadline {
            let waited =
                format!("the agent is installed and keeps trying, but has not joined within {}", roughly(patience));
            return Err(anyhow!(cause).context(waited));
        }
        std::thread::sleep(POLL);
    }
}
