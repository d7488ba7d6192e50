//! The agent's side of floating IPs, against the simulated clouds.

use std::net::IpAddr;
use std::process::Command;
use std::time::Duration;

use muster_agent::floating::Mover;
use muster_shared::desired::{CloudCredentials, FloatingSpec, Resource, Route};
use muster_shared::wire::{Dismissal, Message};
use muster_tests::cloud::{Call, Cloud, Fault, Moment, NETWORK_ID, Simulator};
use muster_tests::{Agent, Build, StandIn, holds_for, run, wait_for, wait_for_some};
use tokio::runtime::Runtime;

/// A cloud with two servers, and an address that neither has.
struct Pair {
    runtime: Runtime,
    cloud: Simulator,
    servers: [i64; 2],
    ip: IpAddr,
    specs: [FloatingSpec; 2],
}

impl Pair {
    fn new(kind: Cloud, is_alias: bool) -> Self {
        let cloud = Simulator::start(kind);
        let peers = ["a", "b"].map(|name| cloud.state().add_stranger(name).clone());
        let address = cloud.state().add_address("vip", None).clone();
        let ip = if is_alias { [127, 2, 9, 9].into() } else { address.ip };
        let specs = [0, 1].map(|own| {
            let (server, target) = (peers[own].id, peers[own].public);
            let route = match kind {
                // The first peer has been deleted.
                _ if is_alias => {
                    Route::HetznerAlias { network: NETWORK_ID, alias: ip, server, peers: vec![9, peers[1 - own].id] }
                }
                Cloud::Hetzner => Route::Hetzner { floating_ip: address.id, server },
                Cloud::Cloudscale => Route::Cloudscale { floating_ip: ip, server: kind.server_id(server) },
                Cloud::Ibm => Route::Ibm { subnet: address.id, target },
            };
            FloatingSpec { endpoint: cloud.endpoint(), credentials: CloudCredentials(kind.vip_token().into()), route }
        });
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        Self { runtime, cloud, servers: peers.map(|peer| peer.id), ip, specs }
    }

    fn start(&self, spec: &FloatingSpec, is_master: bool) -> Mover {
        let _inside = self.runtime.enter();
        let mover = Mover::start(spec.clone(), Default::default());
        mover.set_master(is_master);
        mover
    }

    #[track_caller]
    fn reaches(&self, peer: usize) {
        wait_for("the address to move", || self.cloud.holder(self.ip) == Some(self.servers[peer]));
    }

    /// Behind everybody's back.
    fn give_to(&self, peer: usize) {
        let mut state = self.cloud.state();
        match self.specs[0].route {
            Route::HetznerAlias { .. } => {
                (state.servers[peer].aliases, state.servers[1 - peer].aliases) = (vec![self.ip], Vec::new())
            }
            _ => state.addresses[0].holder = Some(self.servers[peer]),
        }
    }

    fn moves(&self) -> usize {
        self.cloud.count(Call::MoveAddress)
    }
}

fn on_every_route(story: impl Fn(Pair) + Sync) {
    std::thread::scope(|scope| {
        for (kind, is_alias) in Cloud::ALL.map(|kind| (kind, false)).into_iter().chain([(Cloud::Hetzner, true)]) {
            let story = &story;
            scope.spawn(move || story(Pair::new(kind, is_alias)));
        }
    });
}

#[test]
fn the_address_follows_the_master_through_faults_under_both_readings_of_each_api() {
    on_every_route(|pair| {
        let [a, b] = [true, false].map(|is_master| pair.start(&pair.specs[usize::from(!is_master)], is_master));
        pair.reaches(0);
        for (is_hard, from, to, peer) in [(false, &a, &b, 1), (true, &b, &a, 0)] {
            from.set_master(false);
            if is_hard {
                pair.cloud.set(|quirks| quirks.harden());
                pair.cloud.set(|quirks| quirks.route_time = Duration::from_millis(50));
            }
            pair.cloud.inject(Call::MoveAddress, if is_hard { Fault::LostReply } else { Fault::Page(502) }, 1);
            to.set_master(true);
            pair.reaches(peer);
        }
    });
}

#[test]
fn a_master_looks_before_it_writes_and_takes_the_address_back_after_two_masters_have_met() {
    on_every_route(|pair| {
        pair.give_to(0);
        let hold = pair.cloud.hold(Call::Any, Moment::AfterEffect);
        let mover = pair.start(&pair.specs[0], false);
        hold.wait_until_reached();
        mover.set_master(true);
        wait_for("the master's look", || pair.cloud.count(Call::Any) == 2);
        hold.release();
        holds_for(Duration::from_millis(100), "an address in place is left alone", || pair.cloud.count(Call::Any) == 2);
        pair.give_to(1);
        mover.masters_met();
        pair.reaches(0);
    });
}

#[test]
fn a_node_that_stops_being_master_in_the_middle_of_a_move_goes_no_further() {
    on_every_route(|pair| {
        let hold = pair.cloud.hold(Call::Any, Moment::AfterEffect);
        let mover = pair.start(&pair.specs[0], false);
        hold.wait_until_reached();
        mover.set_master(true);
        wait_for("the master's look", || pair.cloud.count(Call::Any) == 2);
        mover.set_master(false);
        hold.release();
        holds_for(Duration::from_millis(200), "it writes nothing", || pair.moves() == 0);
    });
}

#[test]
fn two_aliases_that_move_at_once_both_arrive_and_other_aliases_stay() {
    let pair = Pair::new(Cloud::Hetzner, true);
    let [second, of_a, of_b] = [1, 2, 3].map(|last| IpAddr::from([127, 2, 9, last]));
    pair.cloud.state().servers[0].aliases = vec![of_a];
    pair.cloud.state().servers[1].aliases = vec![pair.ip, of_b, second];
    let mut other = pair.specs[0].clone();
    if let Route::HetznerAlias { alias, .. } = &mut other.route {
        *alias = second;
    }
    let _movers = [&pair.specs[0], &other].map(|spec| pair.start(spec, true));
    wait_for("both", || pair.cloud.state().servers[0].aliases.len() == 3);
    assert_eq!([of_a, of_b].map(|ip| pair.cloud.holder(ip).unwrap()), pair.servers);
    assert_eq!(pair.moves(), 4);
}

#[test]
fn a_backup_reports_a_token_that_is_revoked_or_can_only_read() {
    on_every_route(|pair| {
        let token = pair.cloud.cloud.vip_token();
        let refusal = || {
            let mover = pair.start(&pair.specs[0], false);
            let problem = wait_for_some("a problem", || mover.problem());
            assert!(problem.contains("refuses the token") && !problem.contains("dummy"), "{problem}");
        };
        pair.cloud.set(|quirks| quirks.read_only = vec![token.into()]);
        // IBM Cloud has no write that is certain to change nothing.
        if pair.cloud.cloud != Cloud::Ibm {
            refusal();
        }
        pair.cloud.set(|quirks| quirks.revoked = vec![token.into()]);
        refusal();
        assert_eq!(pair.cloud.holder(pair.ip), None);
    });
}

#[test]
fn a_token_lies_only_in_a_private_file_and_leaves_the_disk_with_its_vip_or_its_node() {
    let (pair, stand_in) = (Pair::new(Cloud::Hetzner, false), StandIn::start());
    let agent = Agent::start(&Build::current(), &stand_in.token.reveal());
    let vip = |token: &str| {
        let floating = FloatingSpec { credentials: CloudCredentials(token.into()), ..pair.specs[0].clone() };
        Resource::Vip(muster_shared::desired::VipSpec {
            name: "front".parse().unwrap(),
            addresses: vec![pair.ip],
            interface: "lo".into(),
            track: Vec::new(),
            on_master: None,
            on_backup: None,
            floating: Some(floating),
        })
    };
    let holders = |token| run(Command::new("grep").args(["-rl", token, "."]).current_dir(agent.root())).stdout;
    let want = |motd: &str, vip: Option<Resource>| {
        // A confined agent attends to VIPs only where it has a keepalived.
        let keepalived = Resource::Held { key: Resource::KEEPALIVED_KEY.into(), reason: String::new() };
        stand_in.want(vip.into_iter().chain([keepalived, stand_in.file("/etc/motd", motd)]).collect(), None);
        wait_for("the state", || agent.read("/etc/motd").as_deref() == Some(motd));
    };
    want("1", Some(vip("first-token")));
    stand_in.wait_for("a verdict", |heard| heard.verdict().is_some());
    wait_for("the token to be tried", || agent.log().contains("refuses the token"));
    assert_eq!(holders("first-token"), "./var/lib/muster-agent/desired.json\n");
    assert_eq!(run(Command::new("stat").arg("-c%a").arg(agent.path("/var/lib/muster-agent/desired.json"))).ok(), "600");
    let said = [agent.log(), agent.run(&["status", "--json"]).ok(), format!("{:?}", stand_in.script().statuses)];
    assert!(said.iter().all(|text| !text.contains("first-token")));

    // The changes stay on trial, so the first state is kept to go back to.
    stand_in.script().deaf = true;
    want("2", Some(vip("second-token")));
    assert_eq!(holders("first-token"), "");
    want("3", None);
    assert_eq!(holders("d-token"), "");
    want("4", Some(vip("third-token")));
    stand_in.send(Message::Dismissed(Dismissal { keep_files: true }).encode().unwrap());
    wait_for("the token to go", || holders("third-token").is_empty());
}
