//! Gathers the node's set of exported records: those of the fleet file, and those of its own programs.

pub mod cli;
mod pace;
mod source;

use std::collections::BTreeMap;
use std::sync::Arc;

use muster_shared::desired::{Resource, ResourceKey};
use muster_shared::exports::{self, ExportSource, Record};
use muster_shared::report::{ResourceState, ResourceStatus};
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::Instant;

use self::pace::Pace;
use self::source::Source;
use crate::layout::Layout;
use crate::reconcile::Watcher;
use crate::record::{Record as _, record};

/// The key under which a fault of the whole set is reported.
const SET_KEY: &str = "exports";

/// What `muster-agent export` has stored. Only the command line writes it.
#[derive(Default, Serialize, Deserialize)]
struct Own {
    records: Vec<Record>,
}

/// The last value of each entry of the fleet file, which outlasts a restart in case its source then fails.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Gathered {
    records: BTreeMap<ResourceKey, Record>,
}

record!(Own, "exports.json");
record!(Gathered, "gathered.json");

/// The whole set, sorted. An entry of the fleet file wins over a program's record.
fn combine(own: &[Record], gathered: &Gathered) -> Vec<Record> {
    let all = own.iter().chain(gathered.records.values());
    let by_name: BTreeMap<_, _> = all.map(|record| ((&record.kind, &record.name), record)).collect();
    by_name.into_values().cloned().collect()
}

pub struct Exports {
    layout: Layout,
    /// `None` before the first desired state.
    sources: Option<BTreeMap<ResourceKey, Source>>,
    /// Only while some source is a file.
    watcher: Option<Arc<Watcher>>,
    news: Arc<Notify>,
    own: Result<Vec<Record>, String>,
    gathered: Gathered,
    stored: Gathered,
    storing: Option<JoinHandle<()>>,
    pace: Pace,
    /// The reconciler has yet to apply the target, which may bring the files and programs that sources need.
    awaits_machine: bool,
    /// The coordinator has yet to get the values that belong to the target.
    owes_values: bool,
    published: Option<Arc<[Record]>>,
    /// Why the set that is published is not the latest, or was not taken.
    refusal: Option<String>,
}

impl Exports {
    pub fn new(layout: &Layout) -> Self {
        let gathered = Gathered::read_or_default(layout);
        let mut exports = Self {
            layout: layout.clone(),
            sources: None,
            watcher: None,
            news: Arc::default(),
            own: Ok(Vec::new()),
            stored: gathered.clone(),
            gathered,
            storing: None,
            pace: Pace::default(),
            awaits_machine: false,
            owes_values: false,
            published: None,
            refusal: None,
        };
        exports.reload();
        exports
    }

    /// Takes up what the command line has stored.
    pub fn reload(&mut self) {
        self.own =
            Own::read(&self.layout).map(|own| own.unwrap_or_default().records).map_err(|error| error.to_string());
        self.pace.note_change(Instant::now());
    }

    /// Follows the exports among these resources. One that is as it was goes on undisturbed.
    pub fn aim(&mut self, resources: &[Resource], retry: bool) {
        let (mut before, mut sources) = (self.sources.take().unwrap_or_default(), BTreeMap::new());
        let mut gathered = Gathered::default();
        for resource in resources {
            let key = resource.key();
            gathered
                .records
                .extend(self.gathered.records.get_key_value(&key).map(|(key, last)| (key.clone(), last.clone())));
            let mut source = match (resource, before.remove(&key)) {
                (Resource::Export(spec), Some(source)) if source.spec == *spec => source,
                (Resource::Export(spec), _) => {
                    let is_file = matches!(spec.source, ExportSource::File(_));
                    let watcher =
                        is_file.then(|| self.watcher.get_or_insert_with(|| Watcher::new(&self.layout).into()).clone());
                    Source::start(spec.clone(), self.layout.clone(), watcher, self.news.clone())
                }
                (_, Some(held)) => held,
                (_, None) => continue,
            };
            source.is_held = !matches!(resource, Resource::Export(_));
            if retry && source.has_failed() {
                source.refresh();
            }
            sources.insert(key, source);
        }
        self.watcher.take_if(|_| !sources.values().any(Source::is_file));
        self.watcher.iter().for_each(|watcher| watcher.retain(|key| sources.contains_key(key)));
        if std::mem::replace(&mut self.gathered, gathered) != self.gathered {
            self.pace.note_change(Instant::now());
        }
        (self.awaits_machine, self.owes_values) = (!sources.is_empty(), true);
        self.sources = Some(sources);
    }

    /// The reconciler has applied the target.
    pub fn note_applied(&mut self, changed_machine: bool) {
        if std::mem::take(&mut self.awaits_machine) {
            for source in self.sources.iter_mut().flat_map(BTreeMap::values_mut) {
                // Not every command: one whose output always differs would drive a loop through a template.
                let is_new = std::mem::take(&mut source.is_new);
                if changed_machine && (is_new || source.is_file() || source.has_failed()) {
                    source.refresh();
                }
            }
        }
    }

    pub fn note_refusal(&mut self, reason: &str) {
        self.refusal = Some(format!("the coordinator refused them: {reason}"));
    }

    /// Publishes what is due, and says when to call again.
    pub fn advance(&mut self, now: Instant) -> Option<Instant> {
        let sources = self.sources.as_ref()?;
        let mut is_complete = true;
        for (key, source) in sources {
            let (is_fresh, value) = source.take_news();
            is_complete &= is_fresh;
            let Some(value) = value else { continue };
            let record = value.map(|value| source.spec.record(value));
            if self.gathered.records.get(key) != record.as_ref() {
                self.gathered.records.remove(key);
                self.gathered.records.extend(record.map(|record| (key.clone(), record)));
                self.pace.note_change(now);
            }
        }
        // After a start, a part of the set would take the rest away from every reader.
        if self.published.is_none() && !is_complete {
            return None;
        }
        let settles = self.owes_values && is_complete && !self.awaits_machine;
        if self.pace.take_due(now, settles) {
            self.publish();
        }
        self.owes_values &= !settles;
        self.pace.due()
    }

    fn publish(&mut self) {
        let set = self.own.as_ref().map(|own| combine(own, &self.gathered)).map_err(String::clone);
        match set.and_then(|set| exports::check_set(&set).map(|()| set)) {
            Ok(set) => {
                self.refusal = None;
                if self.published.as_deref() != Some(&set) {
                    self.published = Some(set.into());
                }
            }
            Err(why) => self.refusal = Some(why),
        }
        if self.stored != self.gathered {
            self.stored = self.gathered.clone();
            let (gathered, layout, earlier) = (self.gathered.clone(), self.layout.clone(), self.storing.take());
            self.storing = Some(tokio::spawn(async move {
                if let Some(earlier) = earlier {
                    let _ = earlier.await;
                }
                if let Ok(Err(error)) = spawn_blocking(move || gathered.write(&layout)).await {
                    tracing::warn!("{error}");
                }
            }));
        }
    }

    /// `None` until the whole set is known.
    pub fn published(&self) -> Option<Arc<[Record]>> {
        self.published.clone()
    }

    pub fn busy(&self) -> Option<String> {
        self.owes_values.then(|| "reading what this node exports".to_owned())
    }

    pub fn statuses(&self) -> impl Iterator<Item = ResourceStatus> {
        let sources = self.sources.iter().flatten().filter(|(_, source)| !source.is_held);
        let refused = |why| (ResourceState::Failed, Some(format!("{why}; the last set stands")));
        let whole = self.refusal.iter().map(move |why| (SET_KEY.to_owned(), refused(why)));
        sources
            .map(|(key, source)| (key.clone(), source.state()))
            .chain(whole)
            .map(|(key, (state, message))| ResourceStatus::new(&key, state, message))
    }

    /// Wakes when [`Self::advance`] has work. Safe to cancel.
    pub async fn changed(&self) {
        let watching = async {
            let (Some(watcher), Some(sources)) = (&self.watcher, &self.sources) else { return };
            loop {
                watcher.next().await.iter().filter_map(|key| sources.get(key)).for_each(Source::stir);
            }
        };
        let notified = self.news.notified();
        tokio::pin!(notified);
        tokio::select! {
            () = &mut notified => {}
            () = watching => notified.await,
        }
    }
}
