//! One run of the engine: from the start to the stop, or where coordinators share a fleet, from an election on.

use std::sync::Arc;

use anyhow::Result;
use tokio::sync::mpsc;

use super::inbox::Inbox;
use super::visits::Visitor;
use super::{Daemon, Handle, Site, clouds, distrust};
use crate::api::callers::Callers;
use crate::engine::{Effect, Engine};
use crate::links::{Line, Links, Tasks};
use crate::providers::ssh::{MaintenanceKey, Ssh};
use crate::store::Store;
use crate::store::etcd::Lease;

pub struct Term {
    pub engine: Engine,
    pub channel: (Handle, Inbox),
    pub store: Box<dyn Store>,
    pub maintenance_key: MaintenanceKey,
    /// Nothing is done outside once this has run out.
    pub lease: Option<Lease>,
    pub lines: mpsc::UnboundedReceiver<Arc<dyn Line>>,
    pub callers: Callers,
}

impl Term {
    /// Returns once the engine has stopped, before any link is closed, so that it takes no node for offline.
    pub async fn run(self, site: Arc<Site>, end: impl Future<Output = ()>) -> Result<()> {
        let Self { engine, channel: (handle, inbox), store, maintenance_key, lease, mut lines, callers } = self;
        let daemon = Arc::new(Daemon {
            engine: handle.clone(),
            site: site.clone(),
            tasks: Tasks::default(),
            clouds: Default::default(),
            allowance: Default::default(),
            lookouts: Default::default(),
        });
        let visitor = Arc::new(Visitor::new(Ssh::new(site.directory.join("ssh"), maintenance_key)?, site.clone()));
        let links = Links::new(daemon.clone());
        let (act, runtime) =
            (effects(daemon.clone(), links.clone(), visitor, lease), tokio::runtime::Handle::current());
        let mut engine_thread = tokio::task::spawn_blocking(move || inbox.run(engine, store, &runtime, act));
        tokio::spawn(distrust::pass_on(site.gate.distrusted_by.subscribe(), handle.clone()));
        tokio::spawn(async move {
            while let Some(line) = lines.recv().await {
                links.attend(line);
            }
        });
        let served = tokio::select! {
            ended = &mut engine_thread => return ended?,
            served = crate::api::serve(callers, daemon) => served,
            () = end => Ok(()),
        };
        handle.stop().await;
        engine_thread.await?.and(served)
    }
}

fn effects(daemon: Arc<Daemon>, links: Arc<Links>, visitor: Arc<Visitor>, lease: Option<Lease>) -> impl Fn(Effect) {
    let runtime = tokio::runtime::Handle::current();
    move |effect| match effect {
        _ if lease.as_ref().is_some_and(|lease| !lease.is_held()) => {}
        Effect::Assign { session, state, header } => links.assign(session, state, header),
        Effect::Retry { session } => links.retry(session),
        Effect::Reboot { session, boot_id } => links.reboot(session, boot_id),
        Effect::End { session, dismissal } => links.end(session, dismissal),
        Effect::Tell { session, message } => links.tell(session, *message),
        Effect::Keys(keys) => {
            if let Err(error) = daemon.follow_keys(&keys) {
                tracing::error!("cannot take up the new CA; restart the coordinator: {error:#}");
            }
        }
        Effect::Cloud(job) => drop(runtime.spawn(fenced(lease.clone(), clouds::run(daemon.clone(), *job)))),
        Effect::Webhook(job) => drop(runtime.spawn(fenced(lease.clone(), crate::webhook::run(daemon.clone(), *job)))),
        Effect::Visit(job) => {
            drop(runtime.spawn(fenced(lease.clone(), visitor.clone().run(*job, daemon.engine.clone()))))
        }
        // On the engine's thread, so that no apply can come to rely on a blob that is about to go.
        Effect::Collect { used, spent } => {
            if let Err(error) = daemon.blobs.collect(&used, &spent) {
                tracing::warn!("cannot remove old blobs: {error}");
            }
        }
    }
}

/// What has been sent may still arrive. The next leader treats it as a coordinator does after a crash.
async fn fenced(lease: Option<Lease>, job: impl Future<Output = ()>) {
    match lease {
        Some(lease) => drop(lease.during(job).await),
        None => job.await,
    }
}
