//! Keeps stored deadlines the same time away when the coordinator's clock is set.
//!
//! What must outlast a restart is stored as a date. All other timers run on [`Now::up`].

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use muster_shared::clock;
use muster_shared::wire::Message;

use super::{Effect, Engine};
use crate::world::{EventKind, Now};

impl Engine {
    /// To be called with each new time, before anything else is. Says whether the clock has been set. `steady` is
    /// monotonic, and unlike [`Now::up`] never stands still.
    pub fn follow_clock(&mut self, steady: Duration, now: Now) -> bool {
        let Some((steady_before, wall_before)) = self.last_seen.replace((steady, now.wall)) else {
            return self.check_clock_at_start(now);
        };
        let passed = SignedDuration::try_from(steady.saturating_sub(steady_before)).unwrap_or_default();
        self.shift_dates(now.wall.duration_since(wall_before).saturating_sub(passed), now)
    }

    /// To be called before the first event is recorded. A later date than the last event's may be the time that the
    /// coordinator was down. An earlier one cannot.
    pub(super) fn check_clock_at_start(&mut self, now: Now) -> bool {
        let last = self.world.events.last_key_value().map(|(_, last)| last.at).filter(|last| now.wall < *last);
        let Some(jump) = last.map(|last| now.wall.duration_since(last)) else { return false };
        let was_set = self.shift_dates(jump, now);
        if jump.as_secs().unsigned_abs() <= clock::TOLERANCE {
            return was_set;
        }
        // Nothing tells how much time has passed since that event. Muster's own tokens are good for one machine only.
        if !self.world.join_tokens.remove_where(|_, token| token.is_an_operators()).is_empty() {
            let message = "all join tokens are revoked, because the clock no longer tells which have expired";
            self.world.record(now, EventKind::Token, None, None, message);
        }
        if !self.world.api_tokens.remove_where(|_, token| token.expires_at.is_some()).is_empty() {
            let message =
                "all API tokens with a --ttl are revoked, because the clock no longer tells which have expired";
            self.world.record(now, EventKind::Token, None, None, message);
        }
        was_set
    }

    fn shift_dates(&mut self, jump: SignedDuration, now: Now) -> bool {
        let seconds = jump.as_secs();
        if seconds.unsigned_abs() <= clock::JUMP {
            return false;
        }
        let way = if seconds > 0 { "forward" } else { "back" };
        let message = format!("the coordinator's clock was set {way} by {}", clock::span(seconds));
        self.world.record(now, EventKind::Coordinator, None, None, &message);

        let shift = |date: &mut Timestamp| *date = date.checked_add(jump).unwrap_or(*date);
        let world = &mut self.world;
        world.join_tokens.update_where(|_| true, |token| shift(&mut token.expires_at));
        world.api_tokens.update_where(|_| true, |token| token.expires_at.iter_mut().for_each(shift));
        world.notices.update_where(|_| true, |notice| shift(&mut notice.at));
        world.secrets.update_where(|_| true, |secret| shift(&mut secret.added_at));
        world.releases.update_where(|_| true, |release| shift(&mut release.added_at));
        world.servers.update_where(|_| true, |server| shift(&mut server.since));
        // `node show` leaves out events from before this date, as those of an earlier node of that name.
        world.nodes.update_where(|node| node.created_at > now.wall, |node| node.created_at = now.wall);
        world.rosters.update_where(
            |_| true,
            |roster| {
                shift(&mut roster.created_at);
                roster.departed.iter_mut().for_each(|gone| shift(&mut gone.until));
            },
        );
        for presence in world.seen.presence.values_mut() {
            presence.clock_offset = presence.clock_offset.saturating_sub(seconds);
            let message = Message::Clock(now.wall.as_second()).into();
            self.effects.push(Effect::Tell { session: presence.session, message });
        }
        self.review_renewals();
        true
    }
}
