//! When to call the cloud next, and what to report meanwhile.

use std::time::Duration;

use tokio::time::Instant;

use super::api::Fault;
use super::clouds::Standing;
use crate::link::backoff::Backoff;

/// The last request of the former master may still land, so the first look comes soon. Each wait doubles.
const FIRST_RECHECK: Duration = Duration::from_secs(3);
const LONGEST_RECHECK: Duration = Duration::from_secs(60);
const TOKEN_CHECK: Duration = Duration::from_secs(15 * 60);
/// Masters meet at each advert for as long as a cable works one way only.
const MEETING_GAP: Duration = Duration::from_secs(10);
const LONGEST_REST: Duration = Duration::from_secs(300);
/// IBM Cloud takes up to five minutes.
const SLOWEST_MOVE: Duration = Duration::from_secs(6 * 60);

pub struct Schedule {
    pub is_master: bool,
    due: Instant,
    /// The cloud wants no call before this.
    rest_until: Instant,
    retries: Backoff,
    recheck: Duration,
    /// The look that the last meeting of masters called for.
    meeting_look: Option<Instant>,
    asked_at: Option<Instant>,
    has_failed: bool,
    denial: Option<String>,
    trouble: Option<String>,
}

fn retries(is_master: bool) -> Backoff {
    match is_master {
        true => Backoff::new(Duration::from_millis(500), Duration::from_secs(15)),
        false => Backoff::new(Duration::from_secs(5), Duration::from_secs(300)),
    }
}

impl Schedule {
    pub fn new(now: Instant) -> Self {
        Self {
            is_master: false,
            due: now,
            rest_until: now,
            retries: retries(false),
            recheck: FIRST_RECHECK,
            meeting_look: None,
            asked_at: None,
            has_failed: false,
            denial: None,
            trouble: None,
        }
    }

    pub fn due(&self) -> Instant {
        self.due.max(self.rest_until)
    }

    pub fn problem(&self) -> Option<String> {
        self.denial.clone().or_else(|| self.trouble.clone())
    }

    pub fn set_master(&mut self, is_master: bool, now: Instant) {
        let due = if is_master { now } else { now + LONGEST_RECHECK };
        let (rest_until, denial) = (self.rest_until, self.denial.take());
        *self = Self { is_master, due, rest_until, denial, retries: retries(is_master), ..Self::new(now) };
    }

    pub fn note_meeting(&mut self, now: Instant) {
        if self.is_master && self.meeting_look.is_none_or(|look| look <= now) {
            let look = self.meeting_look.map_or(now, |last| now.max(last + MEETING_GAP));
            if look == now {
                self.recheck = FIRST_RECHECK;
            }
            self.meeting_look = Some(look);
            self.due = self.due.min(look);
        }
    }

    /// A backup whose token works counts as [`Standing::Here`].
    pub fn record(&mut self, result: Result<Standing, Fault>, now: Instant) {
        let had_failed = std::mem::replace(&mut self.has_failed, result.is_err());
        let pause = match result {
            Ok(Standing::Here) => {
                (self.denial, self.trouble, self.asked_at) = (None, None, None);
                self.retries.reset();
                let pause = if self.is_master { self.recheck } else { TOKEN_CHECK };
                // Not begun anew by a move, or two masters that cannot hear each other would use up the quota.
                self.recheck = LONGEST_RECHECK.min(self.recheck * 2);
                pause
            }
            Ok(Standing::Asked) => {
                let is_late = now >= *self.asked_at.get_or_insert(now) + SLOWEST_MOVE;
                let late = "the cloud has been asked for the floating IP for minutes, and has not moved it";
                (self.denial, self.trouble) = (None, is_late.then(|| late.to_owned()));
                self.retries.pause()
            }
            Err(fault) => {
                self.rest_until = now + fault.rest.unwrap_or_default().min(LONGEST_REST);
                if fault.is_denial() {
                    self.denial = Some(format!("the cloud refuses the token of this VIP: {}", fault.message));
                } else if had_failed {
                    let action = if self.is_master { "bring the floating IP here" } else { "look at the floating IP" };
                    self.trouble = Some(format!("cannot {action}: {}", fault.message));
                }
                self.retries.pause()
            }
        };
        self.due = self.meeting_look.filter(|look| *look > now).map_or(now + pause, |look| look.min(now + pause));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    /// The seconds of an hour in which the cloud is called.
    fn calls(
        is_master: bool,
        meets: impl Fn(u32) -> bool,
        answer: impl Fn() -> Result<Standing, Fault>,
    ) -> (Vec<u32>, Schedule) {
        let start = Instant::now();
        let mut schedule = Schedule::new(start);
        if is_master {
            schedule.set_master(true, start);
        }
        let is_call = |second: &u32| {
            let now = start + SECOND * *second;
            if meets(*second) {
                schedule.note_meeting(now);
            }
            (schedule.due() <= now).then(|| schedule.record(answer(), now)).is_some()
        };
        ((0..3600).filter(is_call).collect(), schedule)
    }

    #[test]
    fn a_master_looks_soon_and_then_each_minute_and_a_backup_four_times_an_hour() {
        assert_eq!(calls(true, |_| false, || Ok(Standing::Here)).0[..8], [0, 3, 9, 21, 45, 93, 153, 213]);
        assert_eq!(calls(false, |_| true, || Ok(Standing::Here)).0, [0, 900, 1800, 2700]);
    }

    #[test]
    fn a_meeting_of_masters_brings_a_look_at_once_and_endless_meetings_leave_most_of_the_quota() {
        assert_eq!(calls(true, |second| second == 100, || Ok(Standing::Here)).0[5..9], [93, 100, 103, 109]);
        assert!(calls(true, |_| true, || Ok(Standing::Here)).0.len() < 400);
    }

    #[test]
    fn a_rate_limit_is_waited_out_whatever_else_happens() {
        let limited = || Err(Fault { status: 429, rest: Some(SECOND * 40), ..Fault::new("slow down") });
        let (seconds, mut schedule) = calls(true, |_| true, limited);
        assert!(seconds.windows(2).all(|pair| pair[1] - pair[0] == 40));
        assert_eq!(schedule.problem().unwrap(), "cannot bring the floating IP here: slow down");
        let due = schedule.due();
        schedule.set_master(true, due - SECOND);
        assert_eq!(schedule.due(), due);
    }

    #[test]
    fn one_failure_is_no_problem_but_a_refused_token_and_a_move_that_never_ends_are() {
        let mut schedule = Schedule::new(Instant::now());
        schedule.record(Err(Fault::new("lost")), Instant::now());
        assert_eq!(schedule.problem(), None);
        schedule.record(Err(Fault { status: 401, ..Fault::new("no") }), Instant::now());
        schedule.set_master(true, Instant::now());
        assert!(schedule.problem().unwrap().contains("refuses the token"));
        assert!(calls(true, |_| false, || Ok(Standing::Asked)).1.problem().unwrap().contains("has not moved it"));
    }
}
