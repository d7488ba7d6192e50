//! The text of one node's generated VRRP instances.
//!
//! Preemption is on, and priorities decide who may use it. Healthy peers lie in one band, with the holder above all
//! but the preferred one. Each trouble moves a peer down by whole bands, so that a better one takes the VIP before
//! this one lets go, and the best of a bad lot still holds it.

use std::net::IpAddr;

use ipnet::IpNet;
use muster_shared::desired::{Track, VipSpec};
use muster_shared::names::Name;

use crate::fleet::vip::{MAX_PEERS, Vip};

const PREFERRED: i32 = 254;
/// The same for every rank, so that a bonus which a dead agent has left behind preempts nobody.
const HOLDER: i32 = 250;
/// A backup waits (256 - priority) / 256 of an advert longer than it must, so these are high.
const FIRST: i32 = 245;
/// Far enough apart that the next in line hears the new holder before its own timer runs out.
const STEP: i32 = 8;
const BAND: i32 = PREFERRED - (FIRST - STEP * (MAX_PEERS as i32 - 1)) + 1;
/// VRRPv2 sends no more of it.
const PASSWORD_LENGTH: usize = 8;

/// One VIP on one of its peers.
pub struct Instance<'a> {
    pub name: &'a Name,
    pub vip: &'a Vip,
    /// Those of `vip`, or the one that its cloud gave. Never empty.
    pub addresses: Vec<IpNet>,
    pub router_id: u8,
    pub auth_pass: Option<String>,
    /// Where the adverts go.
    pub interface: String,
    /// Where the addresses go, which differs for a floating IP whose peers talk over a private network.
    pub address_interface: String,
    pub source: IpAddr,
    /// The other peers, sorted. There may be none.
    pub peers: Vec<IpAddr>,
    /// Its place in line, from 0 to 4. No two peers have the same for long.
    pub rank: usize,
    /// It takes the VIP from a healthy holder.
    pub is_preferred: bool,
    /// A peer still runs a hand-written config, whose priority means nothing to us, so nobody may preempt.
    pub is_taking_over: bool,
}

impl Instance<'_> {
    fn priority(&self) -> i32 {
        if self.is_preferred { PREFERRED } else { FIRST - STEP * self.rank.min(MAX_PEERS - 1) as i32 }
    }

    /// What a 1 in each file adds to the priority. A weight of 0 makes it a fault instead.
    fn weights(&self) -> Vec<(Track<'_>, i32)> {
        // While nobody preempts, only a fault moves the VIP.
        let mut weights = vec![(Track::Drain, if self.is_taking_over { 0 } else { -BAND })];
        weights.extend((!self.is_preferred).then(|| (Track::Holder(self.name), HOLDER - self.priority())));
        weights.extend((!self.vip.track.is_empty()).then_some((Track::Unfit(self.name), -2 * BAND)));
        if !self.vip.services.is_empty() {
            weights.extend([(Track::Unbalanced, -3 * BAND), (Track::Stalled, -3 * BAND)]);
        }
        weights
    }

    fn text(&self) -> String {
        let (vip, millis) = (self.vip, self.vip.advert_interval.as_millis());
        let mut lines = vec![
            "state BACKUP".to_owned(),
            format!("interface {}", word(&self.interface)),
            format!("version {}", vip.vrrp_version),
            format!("virtual_router_id {}", self.router_id),
            format!("priority {}", self.priority()),
            format!("advert_int {}.{:03}", millis / 1000, millis % 1000),
        ];
        let fixed = [
            // The user's own global_defs may say otherwise.
            "strict_mode off",
            "promote_secondaries",
            // When two masters meet, the loser's last advert makes the winner announce the address once more.
            "higher_prio_send_advert true",
            "lower_prio_no_advert false",
            "garp_lower_prio_repeat 2",
            "garp_lower_prio_delay 1",
            "garp_master_delay 1",
            "garp_master_refresh 60",
        ];
        lines.extend(fixed.into_iter().chain(self.is_taking_over.then_some("nopreempt")).map(str::to_owned));
        if let Some(password) = &self.auth_pass {
            let password: String = word(password).chars().take(PASSWORD_LENGTH).collect();
            lines.extend(block("authentication", ["auth_type PASS".to_owned(), format!("auth_pass \"{password}\"")]));
        }
        let first = self.addresses.first().map(IpNet::addr);
        if !vip.multicast {
            // With no peer, keepalived falls back on multicast, and drops the address in the reload that brings one.
            // Adverts to the VIP itself never leave its holder.
            let peers = self.peers.iter().copied().chain(first.filter(|_| self.peers.is_empty()));
            lines.push(format!("unicast_src_ip {}", self.source));
            lines.extend(block("unicast_peer", peers.map(|peer| peer.to_string())));
        }
        for (keyword, is_advertised) in [("virtual_ipaddress", true), ("virtual_ipaddress_excluded", false)] {
            let fits = |address: &&IpNet| first.is_some_and(|ip| ip.is_ipv4() == address.addr().is_ipv4());
            let addresses = self.addresses.iter().filter(|address| fits(address) == is_advertised);
            let device = word(&self.address_interface);
            lines.extend(block(keyword, addresses.map(|address| format!("{address} dev {device}"))));
        }
        let weights = self.weights().into_iter().map(|(track, weight)| format!("{} weight {weight}", track.name()));
        lines.extend(block("track_file", weights));
        block(&format!("vrrp_instance {}", self.name), lines).join("\n")
    }
}

pub fn config(instances: &[Instance<'_>]) -> String {
    let mut tracks = Vec::new();
    for (track, _) in instances.iter().flat_map(Instance::weights) {
        if !tracks.contains(&track) {
            tracks.push(track);
        }
    }
    let declared = tracks.into_iter().map(|track| {
        // After a boot, these count against the node until somebody knows better.
        let at_first = matches!(track, Track::Unfit(_) | Track::Unbalanced).then(|| "init_file 1".to_owned());
        let lines = [format!("file {}", track.path())].into_iter().chain(at_first);
        block(&format!("track_file {}", track.name()), lines).join("\n")
    });
    declared.chain(instances.iter().map(Instance::text)).map(|part| part + "\n").collect()
}

/// Nothing, if it has no lines.
fn block(head: &str, lines: impl IntoIterator<Item = String>) -> Vec<String> {
    let lines: Vec<_> = lines.into_iter().map(|line| format!("    {line}")).collect();
    if lines.is_empty() { lines } else { [vec![format!("{head} {{")], lines, vec!["}".to_owned()]].concat() }
}

/// keepalived has no escapes, so what could end a word or a line is replaced.
fn word(text: &str) -> String {
    text.chars().map(|c| if c.is_ascii_graphic() && !"\"\\$".contains(c) { c } else { '_' }).collect()
}

/// What the agent needs to know beside the config.
pub fn spec(instance: &Instance<'_>) -> VipSpec {
    VipSpec {
        name: instance.name.clone(),
        addresses: instance.addresses.iter().map(IpNet::addr).collect(),
        interface: instance.address_interface.clone(),
        track: instance.vip.track.iter().cloned().collect(),
        on_master: instance.vip.on_master.clone(),
        on_backup: instance.vip.on_backup.clone(),
        floating: None,
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::fleet::vip::VipKind;
    use crate::plan::vip::haproxy::tests::service;

    fn vip(name: &Name) -> Vip {
        Vip {
            pool: name.clone(),
            kind: VipKind::Lan,
            addresses: ["192.0.2.100/24", "2001:db8::1/64"].map(|address| address.parse().unwrap()).into(),
            interface: None,
            router_id: None,
            advert_interval: Duration::from_millis(20),
            vrrp_version: 3,
            auth_pass: None,
            multicast: false,
            prefer: None,
            track: [name.clone()].into(),
            on_master: None,
            on_backup: None,
            services: [(name.clone(), service())].into(),
        }
    }

    fn instance<'a>(name: &'a Name, vip: &'a Vip) -> Instance<'a> {
        Instance {
            name,
            vip,
            addresses: vip.addresses.clone(),
            router_id: 7,
            auth_pass: None,
            interface: "eth0".into(),
            address_interface: "eth1".into(),
            source: "192.0.2.1".parse().unwrap(),
            peers: Vec::new(),
            rank: 0,
            is_preferred: false,
            is_taking_over: false,
        }
    }

    #[test]
    fn any_peer_in_less_trouble_outbids_any_in_more_and_only_the_preferred_one_outbids_a_holder() {
        let name = "front".parse().unwrap();
        let vip = vip(&name);
        let bids = |tracks: &[Track], preferred: &[bool]| -> Vec<i32> {
            let peers = preferred.iter().flat_map(|is_preferred| (0..MAX_PEERS).map(|rank| (rank, *is_preferred)));
            let bid = |(rank, is_preferred)| {
                let peer = Instance { rank, is_preferred, ..instance(&name, &vip) };
                let weights = peer.weights().into_iter().filter(|(track, _)| tracks.contains(track));
                peer.priority() + weights.map(|(_, weight)| weight).sum::<i32>()
            };
            peers.map(bid).collect()
        };
        let (drain, unfit, holder) = (Track::Drain, Track::Unfit(&name), Track::Holder(&name));
        let worsening: [&[Track]; 6] =
            [&[], &[drain], &[unfit], &[Track::Unbalanced], &[Track::Stalled, drain], &[Track::Unbalanced, unfit]];
        for pair in worsening.windows(2) {
            let (better, worse) = (bids(pair[0], &[false, true]), bids(&[pair[1], &[holder]].concat(), &[false, true]));
            assert!(better.iter().min() > worse.iter().max() && worse.iter().all(|bid| *bid > 1), "{pair:?}");
        }
        assert!(bids(&[holder], &[false]).iter().min() > bids(&[], &[false]).iter().max());
        assert!(bids(&[], &[true]).iter().min() > bids(&[holder], &[false]).iter().max());
    }

    #[test]
    fn a_lone_peer_stays_on_unicast_and_a_password_stays_a_word() {
        let name = "front".parse().unwrap();
        let vip = vip(&name);
        let text = config(&[Instance { auth_pass: Some("a\"\n}b$cdefg".into()), ..instance(&name, &vip) }]);
        let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
        for part in [
            "advert_int 0.020",
            "auth_pass \"a__}b_cd\" }",
            "unicast_peer { 192.0.2.100 }",
            "virtual_ipaddress { 192.0.2.100/24 dev eth1 } virtual_ipaddress_excluded { 2001:db8::1/64 dev eth1 }",
        ] {
            assert!(text.contains(part), "{part} is not in {text}");
        }
    }
}
