//! Sessions, and what nodes say in them. This is where a node's text is made harmless.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use muster_shared::identity::PublicKey;
use muster_shared::names::NodeId;
use muster_shared::report::{self, Facts, Sample, Status, Upgrade};
use muster_shared::wire::{self, Credential, Greeting, Message, Welcome};
use muster_shared::{diff, text};

use super::transitions::{transitions, vip_transitions};
use super::{Admission, Effect, Engine};
use crate::world::{Absence, Addresses, Attendance, Build, EventKind, Node, Now, Presence, START_GRACE};

/// The most addresses, disks or VRRP instances that are kept of one node.
const MOST_ITEMS: usize = 1024;
const MOST_BACKENDS: usize = 50_000;

#[derive(Debug)]
pub enum Report {
    Facts(Facts),
    Sample(Sample),
    Status(Status),
    Upgrade(Upgrade),
    /// A checked set, or why the one that was sent is refused.
    Exports(Result<Vec<muster_shared::exports::Record>, String>),
    Renewed(Credential),
    /// The answer to a roll call.
    Here(u64),
    Clock(i64),
}

fn tame(text: &mut String, most: usize) {
    // As most keys are, and a status has one for each resource.
    let is_plain = text.len() <= most && text.bytes().all(|byte| byte.is_ascii_graphic());
    if !is_plain {
        *text = text::clip(&text::one_line(&text::clip(text, most)), most);
    }
}

fn tame_message(message: &mut Option<String>) {
    message.iter_mut().for_each(|message| tame(message, report::MAX_MESSAGE));
}

impl Report {
    /// What a node says of its certificate, its being there and its clock.
    pub fn of_identity(message: &Message) -> Option<Self> {
        match *message {
            Message::Renewed(credential) => Some(Self::Renewed(credential)),
            Message::Here(number) => Some(Self::Here(number)),
            Message::Clock(seconds) => Some(Self::Clock(seconds)),
            _ => None,
        }
    }

    /// Leaves no control character and no second line in any text but a diff, and bounds every size.
    pub fn tamed(mut self) -> Self {
        match &mut self {
            Self::Facts(Facts { hostname, os, os_id, os_version, kernel, boot_id, addresses, .. }) => {
                addresses.truncate(MOST_ITEMS);
                let interfaces = addresses.iter_mut().map(|address| &mut address.interface);
                for text in [hostname, os, os_id, os_version, kernel, boot_id].into_iter().chain(interfaces) {
                    tame(text, 200);
                    *text = crate::plan::template::without_stand_ins(text);
                }
            }
            Self::Sample(sample) => {
                sample.disks.truncate(MOST_ITEMS);
                sample.disks.iter_mut().for_each(|disk| tame(&mut disk.mount, 200));
                sample.load = sample.load.map(|load| if load.is_finite() { load } else { 0.0 });
            }
            Self::Status(status) => {
                [&mut status.busy, &mut status.failure].into_iter().for_each(tame_message);
                status.resources.truncate(2 * wire::MAX_RESOURCES);
                for resource in &mut status.resources {
                    tame(&mut resource.key, 4096);
                    tame_message(&mut resource.message);
                    resource.diff =
                        resource.diff.as_deref().map(|diff| text::printable(&text::clip(diff, diff::MAX_OUTPUT)));
                }
                status.checks.truncate(wire::MAX_RESOURCES);
                status.checks.iter_mut().for_each(|check| tame_message(&mut check.message));
                status.vrrp.truncate(MOST_ITEMS);
                for vrrp in &mut status.vrrp {
                    tame(&mut vrrp.instance, 200);
                    vrrp.addresses.truncate(MOST_ITEMS);
                    tame_message(&mut vrrp.problem);
                }
                status.backends.truncate(MOST_BACKENDS);
                status.backends.iter_mut().flat_map(|backend| &mut backend.message).for_each(|text| tame(text, 200));
            }
            Self::Exports(_) | Self::Renewed(_) | Self::Here(_) | Self::Clock(_) => {}
            Self::Upgrade(upgrade) => {
                [&mut upgrade.busy, &mut upgrade.obstacle].into_iter().for_each(tame_message);
                upgrade.failed.iter_mut().for_each(|failed| tame(&mut failed.cause, report::MAX_MESSAGE));
            }
        }
        self
    }
}

impl Engine {
    /// Begins a session, in place of any that the node has; [`Self::greet`] asks first whether it may. The caller
    /// adds the coordinator's addresses to the welcome.
    pub fn connect(
        &mut self,
        key: PublicKey,
        (session, remote): (u64, SocketAddr),
        greeting: Greeting,
        now: Now,
    ) -> Admission<Welcome> {
        self.recognise(key, &greeting, now);
        let node = self.world.seen.by_key.get(&key).and_then(|id| self.world.nodes.get(id)).cloned();
        let (Some(node), Some(fleet)) = (node, self.world.fleet().map(|fleet| fleet.name.clone())) else {
            return self.turn_away(
                key,
                wire::Refusal { reason: "the coordinator does not know this node".into(), permanent: false },
            );
        };
        let Greeting { commit, mut version, arch, binary, holds, credential, clock, seat, .. } = greeting;
        tame(&mut version, 64);
        if let Some(old) = node.build.as_ref().filter(|old| old.binary != binary) {
            let message = format!("runs agent {}, after {}", commit.short(), old.commit.short());
            self.world.record(now, EventKind::Upgrade, None, Some(&node.name), &message);
        } else if node.absence.is_some() {
            self.world.record(now, EventKind::Link, None, Some(&node.name), "online");
        }
        self.update_node(&node.id, |node| {
            (node.build, node.absence) = (Some(Build { commit, version, arch, binary }), None);
            node.credential = credential;
        });
        self.generations += 1;
        let ticket = self.generations;

        let presence = Presence {
            coordinator: None,
            session,
            remote,
            transport: Default::default(),
            connected_at: now.up,
            attendance: Attendance { seat, ticket, displaced: None, called: None, answered: None },
            clock_offset: clock.saturating_sub(now.wall.as_second()),
            stirred_at: now.up,
            vrrp_changed_at: now.up,
            held: holds,
            expected: None,
            retrying: false,
            told_to_reboot: false,
            queued: None,
            status: None,
            upgrade: Upgrade::default(),
            sample: None,
        };
        if let Some(old) = self.world.seen.presence.insert(node.id.clone(), presence) {
            self.effects.push(Effect::End { session: old.session, dismissal: None });
        }
        self.stale.insert(node.id.clone());
        if let Some(claim) = &node.claim {
            self.world
                .seen
                .visits
                .entry(claim.access.machine())
                .and_modify(|visit| (visit.finding, visit.failures) = (None, 0));
            self.review_machines();
        }
        self.consider_renewal(&node.id, now);
        self.tell_spread(session);
        let Node { id, name, pool, .. } = node;
        let clock = now.wall.as_second();
        Admission::Admitted(Welcome { node: id, name, pool, fleet, addresses: Vec::new(), clock, ticket })
    }

    /// Takes note of where a session comes from now.
    pub fn follow_link(&mut self, id: &NodeId, session: u64, remote: SocketAddr) {
        if let Some(presence) = self.world.seen.presence.get_mut(id).filter(|presence| presence.session == session) {
            presence.remote = remote;
        }
    }

    /// `planned`: the agent is only switching binaries, which is no event.
    pub fn disconnect(&mut self, id: &NodeId, session: u64, why: &str, planned: bool, now: Now) {
        if self.world.seen.presence.get(id).is_some_and(|presence| presence.session == session) {
            self.world.seen.presence.remove(id);
            self.world.seen.lost_at.insert(id.clone(), now.up);
            self.mark_absent(id, why, planned, now);
        }
    }

    pub(super) fn mark_absent(&mut self, id: &NodeId, why: &str, planned: bool, now: Now) {
        let why = text::clip(&text::one_line(why), 200);
        if let Some(name) = self.world.nodes.get(id).filter(|_| !planned).map(|node| node.name.clone()) {
            self.world.record(now, EventKind::Link, None, Some(&name), &format!("offline: {why}"));
        }
        self.update_node(id, |node| node.absence = Some(Absence { since: now.wall, why }));
        self.review_machines();
    }

    /// Once every node has had time to call, those that have not are offline. Says when that will be.
    pub(super) fn end_grace(&mut self, now: Now) -> Option<Duration> {
        if now.up < START_GRACE {
            return Some(START_GRACE);
        }
        if !std::mem::replace(&mut self.grace_over, true) {
            let is_missing = |node: &&Node| {
                let seen = &self.world.seen;
                let has_called = seen.presence.contains_key(&node.id) || seen.lost_at.contains_key(&node.id);
                node.build.is_some() && node.absence.is_none() && !has_called
            };
            for id in self.world.nodes.values().filter(is_missing).map(|node| node.id.clone()).collect::<Vec<_>>() {
                self.mark_absent(&id, "not heard from since the coordinator started", false, now);
            }
        }
        None
    }

    /// Takes a [`Report::tamed`] report.
    pub fn report(&mut self, id: &NodeId, session: u64, report: Report, now: Now) {
        let Some(presence) = self.world.seen.presence.get_mut(id).filter(|presence| presence.session == session) else {
            return;
        };
        let Some(node) = self.world.nodes.get(id) else { return };
        if !matches!(report, Report::Sample(_)) {
            self.stirred.insert(id.clone());
        }
        match report.masked(&self.world.seen.mask) {
            Report::Sample(sample) => {
                self.world.seen.load.entry(id.clone()).or_default().note(&sample, node.facts.as_ref(), now.up);
                presence.sample = Some(sample);
            }
            Report::Upgrade(upgrade) => presence.upgrade = upgrade,
            Report::Clock(seconds) => presence.clock_offset = seconds.saturating_sub(now.wall.as_second()),
            Report::Here(number) => {
                let call = presence.attendance.called.filter(|(called, _)| *called == number);
                presence.attendance.answered = call.map(|(_, at)| at).or(presence.attendance.answered);
            }
            Report::Renewed(credential) => self.update_node(id, |node| node.credential = Some(credential)),
            Report::Exports(set) => self.take_exports(id, set, now),
            Report::Facts(facts) => {
                let listed = node.claim.as_ref().and_then(|claim| claim.access.host.parse::<IpAddr>().ok());
                let known = [listed, node.addresses.private, node.addresses.public].into_iter().flatten();
                let known: Vec<_> =
                    known.chain(Addresses::of_link(&facts, presence.remote.ip().to_canonical())).collect();
                let addresses = Addresses::choose(&facts, &known);
                // A machine that is between two leases has not stopped having an address.
                let addresses = if addresses.main().is_some() { addresses } else { node.addresses };
                let is_first = node.facts.is_none() && node.hosting.is_some();
                self.update_node(id, |node| (node.facts, node.addresses) = (Some(facts), addresses));
                if is_first {
                    self.review_machines();
                }
            }
            Report::Status(status) => {
                let old = presence.status.take();
                let events = old.as_ref().map(|old| transitions(old, &status)).unwrap_or_default();
                let of_vips =
                    old.as_ref().map(|old| vip_transitions(old, &status, &node.virtual_addresses)).unwrap_or_default();
                if old.is_none_or(|old| old.vrrp != status.vrrp) {
                    presence.vrrp_changed_at = now.up;
                    self.vrrp_moved |= !status.vrrp.is_empty() || !node.virtual_addresses.is_empty();
                }
                let virtual_addresses = status.vrrp.iter().flat_map(|vrrp| vrrp.addresses.iter().copied()).collect();
                // An agent that has just started has not looked at keepalived yet.
                let knows_vrrp = status.busy.is_none() || !status.vrrp.is_empty();
                let name = node.name.clone();
                let vrrp_moved = knows_vrrp && node.virtual_addresses != virtual_addresses;
                (presence.status, presence.retrying) = (Some(status), false);

                for (kind, message) in events {
                    self.world.record(now, kind, None, Some(&name), &message);
                }
                for (kind, vip, message) in of_vips {
                    self.world.record_of_vip(now, kind, &vip, Some(&name), &message);
                }
                if self.world.seen.kept.contains_key(id) {
                    self.review_machines();
                }
                if vrrp_moved {
                    self.update_node(id, |node| node.virtual_addresses = virtual_addresses);
                }
            }
        }
    }
}
