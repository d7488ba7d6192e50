//! What a client sees when a VIP moves, beside hand-written keepalived on the same hosts.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, sleep};
use std::time::Duration;

use muster_tests::lab::{Host, Lab, Pace};
use muster_tests::{Build, Coordinator, restamp, run, wait_for};

use crate::table::{Row, Table, Value};

const VIP: &str = "10.77.0.100";
const FRONT: &str = "10.77.0.100:80";
/// An outage is the gap between two answers, so it is too long by up to one of these timeouts and a pause.
const HASTY: Pace = Pace {
    pause: Duration::from_millis(1),
    connect_timeout: Duration::from_millis(4),
    answer_timeout: Duration::from_millis(10),
};
const EAGER: Pace = Pace { pause: Duration::from_millis(2), ..Pace::PATIENT };
const DEFAULT: &str = "priority 100";
const TUNED: &str = "version 3\n advert_int 0.1\n priority 250";

/// The distribution's HAProxy is the backend on 8080, and for the baselines also the front on 80.
/// It takes both families, because a node is known by the address with which it reached the coordinator.
fn serve(host: &Host, ports: &str) {
    let config = format!(
        "frontend all\n mode http\n timeout client 5s\n bind {ports} v4v6\n \
         http-request return status 200 content-type text/plain string hello\n"
    );
    host.write("/etc/haproxy/haproxy.cfg", config);
    host.write("/etc/systemd/system/haproxy.service.d/stay-dead.conf", "[Service]\nRestart=no\n");
    host.sh("systemctl daemon-reload; systemctl restart haproxy");
}

/// One instance for each of `settings`, with the addresses from .`first` on.
fn run_by_hand(pair: &[Host], first: usize, settings: &[&str]) {
    for (host, peer) in pair.iter().zip(pair.iter().rev().map(Host::address)) {
        let instance = |(id, settings): (usize, &&str)| {
            format!(
                "vrrp_instance v{id} {{\n state BACKUP\n nopreempt\n interface eth0\n virtual_router_id {id}\n {settings}\n \
                 unicast_peer {{\n {peer}\n }}\n virtual_ipaddress {{\n 10.77.0.{id}/24\n }}\n track_script {{\n up\n }}\n}}\n"
            )
        };
        let script = "vrrp_script up {\n script \"/usr/bin/pgrep -x haproxy\"\n interval 1\n}\n".to_owned();
        host.write(
            "/etc/keepalived/keepalived.conf",
            script + &(first..).zip(settings).map(instance).collect::<String>(),
        );
        host.sh("systemctl restart keepalived");
    }
}

/// `backends` is a pool.
fn fleet(backends: &str, front: &str, service: &str) -> String {
    format!(
        "name = 'bench'\n[rollout]\nsoak = '0s'\n[pools.lb]\n[pools.web]\n[[checks]]\nname = 'app'\ntcp = '127.0.0.1:8080'\n\
         [vips.front]\npool = 'lb'\naddress = '{VIP}/24'\n{front}\n\
         [vips.front.services.web]\nport = 80\nbackends = {{ pools = ['{backends}'], port = 8080 }}\n{service}\n"
    )
}

fn run_by_muster(lab: &Lab, build: &Build, fleet: &str) -> Coordinator {
    let coordinator = lab.coordinator(build);
    coordinator.apply(fleet);
    for (number, host) in (1..).zip(&lab.hosts()[..2]) {
        host.sh("systemctl stop keepalived; rm -f /etc/keepalived/keepalived.conf");
        serve(host, ":::8080");
        host.join(&coordinator, "lb", &format!("lb-{number}"));
    }
    coordinator.wait_until_converged(2);
    coordinator
}

/// `rest` lets the host that was mended become a backup again.
fn outages(lab: &Lab, trials: usize, rest: Duration, harm: impl Fn(&Host), mend: impl Fn(&Host)) -> Value {
    let (client, masters) = (lab.client(FRONT, HASTY), lab.masters(VIP));
    let holder = || *masters.take().holders.last().unwrap();
    let trial = |number: usize| {
        // So that the trials fall at different points between two adverts.
        sleep(rest + Duration::from_millis(173 * number as u64));
        // After two masters have met, the defaults may leave the loser in this cache.
        lab.sh("ip neighbour flush dev br0");
        let first = holder();
        client.take();
        harm(lab.host(first));
        wait_for("the VIP to move", || holder() != first);
        let gap = client.take().longest_gap;
        mend(lab.host(first));
        gap
    };
    Value::times((0..trials).map(trial))
}

fn failed_during(lab: &Lab, work: impl FnOnce()) -> Value {
    sleep(Duration::from_secs(3));
    let client = lab.client(FRONT, EAGER);
    client.take();
    work();
    let tally = client.take();
    let (failed, answered) = (tally.failures.len() as u64, tally.answers.values().sum::<u32>());
    Value::count_of(failed, failed + u64::from(answered))
}

pub fn measure(build: &Build, table: &Table, thorough: bool) {
    let (trials, changes) = if thorough { (6, 100) } else { (3, 8) };
    let (lab, rest) = (Lab::start(3), Duration::from_secs(3));
    let (pair, web) = (&lab.hosts()[..2], lab.host(3));
    let shell = |script: &'static str| move |host: &Host| _ = host.sh(script);
    pair.iter().for_each(|host| serve(host, ":::80,:::8080"));
    let [default, tuned] = [DEFAULT, TUNED].map(|settings| {
        run_by_hand(pair, 100, &[settings]);
        [
            outages(&lab, trials, rest, Host::cut, Host::mend),
            outages(
                &lab,
                trials,
                rest,
                shell("systemctl kill --signal=KILL haproxy"),
                shell("systemctl start haproxy"),
            ),
            outages(&lab, trials, rest, shell("systemctl stop keepalived"), shell("systemctl start keepalived")),
        ]
    });
    let beside = |at: usize, row: Row| {
        row.baseline("keepalived's defaults", default[at]).baseline("keepalived, tuned", tuned[at])
    };
    let reload = shell("systemctl reload haproxy keepalived; sleep 0.1");
    let by_hand = failed_during(&lab, || (0..changes).for_each(|_| pair.iter().for_each(reload)));

    // As in the baselines, the host that is harmed is no backend of the one that takes over.
    let coordinator = run_by_muster(&lab, build, &fleet("web", "", ""));
    serve(web, ":::8080");
    web.join(&coordinator, "web", "web-1");
    coordinator.wait_until_converged(3);
    let cut = outages(&lab, trials, rest, Host::cut, Host::mend);
    table.add(
        beside(0, Row::new("vip-cut", "VIP outage when its holder's cable is cut", cut)).at_most(Value::millis(320)),
    );
    let dead = outages(&lab, trials, rest, shell("systemctl kill --signal=KILL muster-balancer"), |_| ());
    table.add(
        beside(1, Row::new("vip-dead-balancer", "VIP outage on a dead balancer", dead)).at_most(Value::millis(200)),
    );
    let node = |verb: &str, host: &Host| _ = coordinator.run(&["node", verb, &host.hostname()]).ok();
    let drained = || outages(&lab, trials, rest, |host| node("drain", host), |host| node("undrain", host));
    table.add(
        beside(2, Row::new("vip-handover", "VIP outage on a planned handover", drained())).at_most(Value::millis(30)),
    );
    coordinator.apply(&fleet("lb", "", ""));
    let figure = "VIP outage on a planned handover, if the holder is a backend too";
    table.add(Row::new("vip-handover-backend", figure, drained()).at_most(Value::millis(30)));

    let change = |number: u32| {
        // Each reloads HAProxy, and every other one keepalived too.
        let track = if number % 4 < 2 { "track = ['app']" } else { "" };
        coordinator.apply(&fleet("lb", track, &format!("idle_timeout = '{}s'", 100 + number)));
    };
    let failed = failed_during(&lab, || (0..changes).for_each(change));
    table.add(
        Row::new("failed-in-changes", format!("Requests failed during {changes} config changes"), failed)
            .at_most(Value::count(0))
            .baseline("reloads by hand", by_hand),
    );
    coordinator.apply(&fleet("web", "", ""));
    let next = coordinator.fleet_dir().join("next-agent");
    restamp(&build.agent(), &next, "next");
    run(coordinator.command(&["release", "add"]).arg(next)).ok();
    let upgraded = |front: &str| fleet("web", front, "") + "[agent]\ncommit = 'next'\n";
    let failed = failed_during(&lab, || _ = coordinator.apply(&upgraded("")));
    assert!(coordinator.nodes().iter().all(|node| node.commit == "next"));
    table
        .add(Row::new("failed-in-upgrade", "Requests failed during an agent upgrade", failed).at_most(Value::count(0)));

    coordinator.apply(&upgraded("advert_interval = '20ms'"));
    coordinator.wait_until_converged(3);
    let is_quick =
        |host: &Host| host.read("/etc/keepalived/keepalived.conf").is_some_and(|text| text.contains("0.020"));
    wait_for("both peers to run again", || pair.iter().all(|host| is_quick(host) && host.is_active("keepalived")));
    let cut = outages(&lab, trials, rest, Host::cut, Host::mend);
    table.add(
        Row::new("vip-cut-quick", "VIP outage on a cut cable, with adverts each 20 ms", cut)
            .at_most(Value::millis(100)),
    );
}

/// Takes ten minutes, or `MUSTER_BENCH_SECONDS`.
pub fn saturate(build: &Build, table: &Table) {
    let period = Duration::from_secs(std::env::var("MUSTER_BENCH_SECONDS").map_or(600, |given| given.parse().unwrap()));
    let lab = Lab::start(4);
    let (ours, theirs) = lab.hosts().split_at(2);
    theirs.iter().for_each(|host| serve(host, ":::8080"));
    run_by_hand(theirs, 110, &[DEFAULT, TUNED, &TUNED.replace("0.1", "0.02")]);
    let quick = "[vips.quick]\npool = 'lb'\naddress = '10.77.0.101/24'\nadvert_interval = '20ms'";
    let _coordinator = run_by_muster(&lab, build, &fleet("lb", "track = ['app']", quick));
    sleep(Duration::from_secs(10));

    let elections = || {
        [(ours, "front"), (ours, "quick"), (theirs, "v110"), (theirs, "v111"), (theirs, "v112")].map(|(pair, name)| {
            let line = format!("({name}) Entering MASTER STATE");
            pair.iter().map(|host| host.journal("keepalived").matches(&line).count()).sum::<usize>()
        })
    };
    let (before, is_over) = (elections(), AtomicBool::new(false));
    assert!(before.iter().all(|count| *count > 0), "an instance has no master: {before:?}");
    let spinners = 8 * thread::available_parallelism().unwrap().get();
    let failed = failed_during(&lab, || {
        thread::scope(|scope| {
            let spin = || while !std::hint::black_box(is_over.load(Ordering::Relaxed)) {};
            (0..spinners).for_each(|_| _ = scope.spawn(spin));
            sleep(period);
            is_over.store(true, Ordering::Relaxed);
        });
    });
    let after = elections();
    let [usual, quick, default, tuned, hasty] = std::array::from_fn(|at| Value::count((after[at] - before[at]) as u64));
    let figure = format!("False failovers in {} with {spinners} busy threads", humantime::format_duration(period));
    table.add(
        Row::new("false-failovers", figure, usual)
            .at_most(Value::count(0))
            .also("with adverts each 20 ms", quick)
            .also("requests failed", failed)
            .baseline("keepalived's defaults", default)
            .baseline("keepalived, tuned", tuned)
            .baseline("tuned, with adverts each 20 ms", hasty),
    );
}
