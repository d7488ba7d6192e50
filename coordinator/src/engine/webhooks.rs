//! Each webhook's queue: one request at a time, in order, repeated until it is taken.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::SignedDuration;
use muster_shared::blob::Hash;
use muster_shared::names::Name;

use super::notices::PAUSE;
use super::{Effect, Engine, Refusal};
use crate::fleet::SecretRef;
use crate::fleet::webhook::Webhook;
use crate::store::vault::Sealed;
use crate::world::{Author, EventKind, News, Notice, Now};

/// For one webhook.
const MOST_QUEUED: usize = 100;
const KEPT_FOR: SignedDuration = SignedDuration::from_hours(24);
const LONGEST_BACKOFF: Duration = Duration::from_secs(300);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(3600);
/// A notice that is refused for what it says must not hold the others up for a day.
const MOST_REFUSALS: u32 = 10;

#[derive(Debug)]
pub struct WebhookJob {
    pub fleet: Name,
    pub notice: Notice,
    /// Or which secret is missing.
    pub target: Result<SealedTarget, String>,
}

#[derive(Debug)]
pub struct SealedTarget {
    pub url: Sealed,
    pub token: Option<Sealed>,
    pub signing_key: Option<Sealed>,
}

/// Why a notice was not taken. It holds no part of the URL.
#[derive(Debug, Clone, Default)]
pub struct Undelivered {
    pub why: String,
    pub retry_after: Option<Duration>,
    /// The receiver objects to this body, and may take another.
    pub is_refused: bool,
}

#[derive(Default)]
pub struct Couriers {
    by_webhook: BTreeMap<Name, Courier>,
    /// The latest revision, as last seen.
    revision: u64,
    due: Option<Duration>,
    notices_made: u64,
}

#[derive(Default)]
struct Courier {
    underway: bool,
    failures: u32,
    refusals: u32,
    has_been_tried: bool,
    /// Why the last request failed.
    error: Option<String>,
    retry_at: Duration,
    /// Failovers gather in one notice until then.
    failovers_at: Duration,
}

impl Engine {
    fn webhook(&self, name: &Name) -> Option<&Webhook> {
        self.world.fleet()?.webhooks.get(name)
    }

    /// The notices that wait for this webhook, oldest first.
    pub fn queued_for<'a>(&'a self, webhook: &'a Name) -> impl Iterator<Item = (&'a u64, &'a Notice)> {
        self.world.notices.iter().filter(move |(_, notice)| notice.webhook == *webhook)
    }

    /// Whether it took its last request. `None` before the first since the start.
    pub fn webhook_is_up(&self, webhook: &Name) -> Option<bool> {
        let courier = self.couriers.by_webhook.get(webhook)?;
        courier.has_been_tried.then_some(courier.error.is_none())
    }

    /// For `muster status`.
    pub fn webhook_problems(&self) -> impl Iterator<Item = String> {
        self.couriers.by_webhook.iter().filter_map(|(name, courier)| {
            let (error, queued) = (courier.error.as_ref()?, self.queued_for(name).count());
            Some(format!(
                "webhook {name} fails, with {queued} queued: {error}; `muster webhook test {name}` tries it now"
            ))
        })
    }

    fn new_notice(&mut self, webhook: &Name, news: News, now: Now) -> Notice {
        self.couriers.notices_made += 1;
        let seed = format!("{} {} {} {}", self.ca, self.world.control.starts, self.couriers.notices_made, now.wall);
        let id = format!("{:.24}", Hash::of(seed.as_bytes()));
        Notice { id, webhook: webhook.clone(), at: now.wall, news, tried: false }
    }

    /// Queues the news, if the webhook has asked for its kind.
    pub(super) fn post(&mut self, webhook: &Name, news: News, now: Now) {
        if !self.webhook(webhook).zip(news.topic()).is_some_and(|(webhook, topic)| webhook.events.contains(&topic)) {
            return;
        }
        let key = self.world.notices.last_key_value().map_or(1, |(key, _)| key + 1);
        if let Some(surplus) = self.to_make_room(webhook) {
            self.drop_notice(surplus, "its queue is full", now);
        }
        let notice = self.new_notice(webhook, news, now);
        self.world.notices.insert(key, notice);
        self.couriers.due = Some(now.up);
    }

    /// Of a full queue, the oldest notice of the commonest kind, so that nodes which flap push out no halt.
    fn to_make_room(&self, webhook: &Name) -> Option<u64> {
        let mut by_topic: BTreeMap<_, Vec<u64>> = BTreeMap::new();
        for (key, notice) in self.queued_for(webhook) {
            by_topic.entry(notice.news.topic()).or_default().push(*key);
        }
        let is_full = self.queued_for(webhook).count() >= MOST_QUEUED;
        by_topic.into_values().max_by_key(Vec::len).filter(|_| is_full)?.first().copied()
    }

    fn drop_notice(&mut self, key: u64, why: &str, now: Now) {
        let Some(Notice { webhook, at, .. }) = self.world.notices.remove(&key) else { return };
        self.world.seen.tally.notice_dropped(&webhook);
        let message = format!("webhook {webhook} will not get the notice of {at:.0}: {why}");
        self.world.record(now, EventKind::Webhook, None, None, &message);
    }

    /// Says when to be called again.
    pub(super) fn tend_webhooks(&mut self, now: Now) -> Option<Duration> {
        let revision = self.world.latest().map_or(0, |(latest, _)| latest.number);
        if std::mem::replace(&mut self.couriers.revision, revision) != revision {
            self.follow_webhooks();
        } else if self.couriers.due.is_none_or(|due| due > now.up) {
            return self.couriers.due;
        }
        let stale = self.world.notices.iter().filter(|(_, notice)| now.wall.duration_since(notice.at) > KEPT_FOR);
        for key in stale.map(|(key, _)| *key).collect::<Vec<_>>() {
            self.drop_notice(key, "it is a day old", now);
        }
        let names: Vec<_> = self.couriers.by_webhook.keys().cloned().collect();
        self.couriers.due = names.iter().filter_map(|name| self.dispatch(name, now)).min();
        self.couriers.due
    }

    /// A new revision may have mended a URL or a secret, so nothing waits for its retry.
    fn follow_webhooks(&mut self) {
        let mut before = std::mem::take(&mut self.couriers.by_webhook);
        for name in self.world.fleet().into_iter().flat_map(|fleet| fleet.webhooks.keys()) {
            let courier = Courier { retry_at: Duration::ZERO, ..before.remove(name).unwrap_or_default() };
            self.couriers.by_webhook.insert(name.clone(), courier);
            self.world.seen.tally.expect_webhook(name);
        }
        self.world.notices.remove_where(|_, notice| !self.couriers.by_webhook.contains_key(&notice.webhook));
    }

    /// Sends the webhook's next notice, or says when that can go.
    fn dispatch(&mut self, name: &Name, now: Now) -> Option<Duration> {
        let courier = self.couriers.by_webhook.get(name).filter(|courier| !courier.underway)?;
        let is_gathering = |notice: &Notice| !notice.tried && matches!(notice.news, News::VipFailover { .. });
        let turns = self.queued_for(name).map(|(key, notice)| {
            let gathers_until = if is_gathering(notice) { courier.failovers_at } else { Duration::ZERO };
            (courier.retry_at.max(gathers_until).max(now.up), *key, is_gathering(notice))
        });
        let (at, key, was_gathering) = turns.min()?;
        if at > now.up {
            return Some(at);
        }
        self.world.notices.update(&key, |notice| notice.tried = true);
        let job = self.job(self.world.notices.get(&key)?.clone())?;
        self.effects.push(Effect::Webhook(Box::new(job)));
        let courier = self.couriers.by_webhook.get_mut(name)?;
        courier.underway = true;
        if was_gathering {
            courier.failovers_at = now.up + PAUSE;
        }
        None
    }

    fn job(&self, notice: Notice) -> Option<WebhookJob> {
        let Webhook { url, token, signing_key, .. } = self.webhook(&notice.webhook)?;
        let sealed = |secret: &SecretRef| self.world.sealed(secret).cloned().ok_or_else(|| secret.missing());
        let target = sealed(url).and_then(|url| {
            let (token, signing_key) = (token.as_ref().map(sealed), signing_key.as_ref().map(sealed));
            Ok(SealedTarget { url, token: token.transpose()?, signing_key: signing_key.transpose()? })
        });
        Some(WebhookJob { fleet: self.world.fleet()?.name.clone(), notice, target })
    }

    pub fn webhook_answered(&mut self, notice: &Notice, result: Result<(), Undelivered>, now: Now) {
        let name = &notice.webhook;
        self.note_webhook_outcome(name, result.as_ref().err(), now);
        let key = self.queued_for(name).find(|(_, queued)| queued.id == notice.id).map(|(key, _)| *key);
        let Some(courier) = self.couriers.by_webhook.get_mut(name) else { return };
        courier.underway = false;
        let Err(Undelivered { retry_after, is_refused, .. }) = result else {
            key.inspect(|key| drop(self.world.notices.remove(key)));
            return;
        };
        let backoff = Duration::from_secs(1 << courier.failures.min(16)).min(LONGEST_BACKOFF);
        courier.retry_at = now.up + backoff.max(retry_after.unwrap_or_default().min(LONGEST_RETRY_AFTER));
        courier.failures += 1;
        courier.refusals += u32::from(is_refused);
        if let Some(key) = key.filter(|_| courier.refusals >= MOST_REFUSALS) {
            courier.refusals = 0;
            self.drop_notice(key, "the receiver refuses it again and again", now);
        }
    }

    /// A success ends the wait of all that is queued.
    pub fn note_webhook_outcome(&mut self, name: &Name, failure: Option<&Undelivered>, now: Now) {
        let Some(courier) = self.couriers.by_webhook.get_mut(name) else { return };
        self.couriers.due = Some(now.up);
        self.world.seen.tally.webhook_request(name, failure.is_none());
        courier.has_been_tried = true;
        let error = failure.map(|failure| self.world.seen.mask.hide(&failure.why));
        if error.is_none() {
            (courier.failures, courier.refusals, courier.retry_at) = (0, 0, Duration::ZERO);
        }
        let message = match (std::mem::replace(&mut courier.error, error.clone()), error) {
            (None, Some(error)) => format!("webhook {name} fails: {error}"),
            (Some(_), None) => format!("webhook {name} works again"),
            _ => return,
        };
        self.world.record(now, EventKind::Webhook, None, None, &message);
    }

    /// A notice that goes past the queue, once. [`Self::note_webhook_outcome`] takes what came of it.
    pub fn test_webhook(&mut self, name: &Name, author: &Author, now: Now) -> Result<WebhookJob, Refusal> {
        let notice = self.new_notice(name, News::Test { author: author.clone() }, now);
        let missing = || Refusal::NotFound(format!("the fleet that was last applied has no [webhooks.{name}]"));
        let job = self.job(notice).ok_or_else(missing)?;
        self.world.record(now, EventKind::Webhook, Some(author), None, &format!("webhook {name} is sent a test"));
        Ok(job)
    }
}
