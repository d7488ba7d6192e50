//! Looks at a topic for all of its readers at once, and only while it has any.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use axum::extract::State;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::Topic;
use super::listing::Listing;
use crate::api::{Failure, show, status, vips};
use crate::daemon::Daemon;

/// A look takes in every node, so a pause this many times as long follows it.
const PAUSE_FOR_A_LOOK: u32 = 20;
const SHORTEST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(3);

/// `None` before the first look.
pub type Latest = watch::Receiver<Option<Arc<Listing>>>;

#[derive(Default)]
pub struct Lookouts(Mutex<BTreeMap<Topic, Weak<Latest>>>);

impl Lookouts {
    /// The lookout stays for as long as the answer is kept.
    pub fn join(&self, daemon: &Arc<Daemon>, topic: Topic) -> Arc<Latest> {
        let mut posted = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        posted.get(&topic).and_then(Weak::upgrade).unwrap_or_else(|| {
            let ((sender, latest), daemon) = (watch::channel(None), daemon.clone());
            tokio::spawn(async move {
                tokio::select! {
                    _ = keep_looking(&daemon, topic, &sender) => {}
                    () = sender.closed() => {}
                }
            });
            let latest = Arc::new(latest);
            posted.insert(topic, Arc::downgrade(&latest));
            latest
        })
    }
}

async fn keep_looking(daemon: &Arc<Daemon>, topic: Topic, sender: &watch::Sender<Option<Arc<Listing>>>) -> Option<()> {
    let mut versions = daemon.engine.version();
    loop {
        versions.mark_unchanged();
        let began = Instant::now();
        let listing = look(daemon, topic).await.ok()?;
        if sender.borrow().as_deref() != Some(&listing) {
            sender.send_replace(Some(Arc::new(listing)));
        } else {
            drop(listing);
        }
        sleep((began.elapsed() * PAUSE_FOR_A_LOOK).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)).await;
        versions.changed().await.ok()?;
    }
}

async fn look(daemon: &Arc<Daemon>, topic: Topic) -> Result<Listing, Failure> {
    Ok(match topic {
        Topic::Status => Listing::of(&[status::status(State(daemon.clone())).await?.0], |_| String::new()),
        Topic::Nodes => {
            let nodes = daemon.engine.read(|engine, _| show::nodes(&engine.world)).await?;
            tokio::task::block_in_place(|| Listing::of(&nodes, |node| node.id.to_string()))
        }
        Topic::Vips => Listing::of(&daemon.engine.read(|engine, _| vips::all(&engine.world)).await?, |vip| {
            // Hand-written instances on different nodes may have one name.
            vip.addresses.iter().fold(vip.name.clone(), |key, address| format!("{key} {address}"))
        }),
    })
}
