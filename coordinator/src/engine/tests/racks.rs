use muster_shared::blob::Hash;
use muster_shared::names::NodeId;

use super::sim::{Sim, author};
use crate::engine::{Errand, Job, JobResult};
use crate::plan::claims::Survey;
use crate::providers::ssh::{AgentState, HostKeys, Inspection, Marker, SshError};

pub(super) fn fleet(size: usize, machines: &[&str]) -> String {
    format!(
        "[providers.rack]\nkind = 'static'\nbootstrap_key = 'key'\n\
         [pools.lb]\nprovider = 'rack'\nsize = {size}\nmachines = {machines:?}\nhostname = 'lb-{{index}}'"
    )
}

/// Ends a visit as the machine's name suggests.
fn finish(sim: &mut Sim, Job { access, errand, .. }: Job) {
    let host = access.host.as_str();
    let result = match errand {
        Errand::Inspect if host == "down" => JobResult::Inspected(Err(SshError::Unreachable("no route".into()))),
        Errand::Inspect => JobResult::Inspected(Ok(Inspection {
            host_keys: HostKeys { machine: Some(format!("key of {host}")), jump: None },
            marker: (host == "theirs").then(|| Marker {
                fleet: "other".parse().unwrap(),
                ca: Hash([1; 32]),
                node: NodeId::from_bytes([1; 6]),
            }),
            has_identity: false,
            agent: AgentState::Missing,
            arch: if host == "arm" { "aarch64" } else { "x86_64" }.parse().unwrap(),
            hostname: "debian".into(),
        })),
        Errand::Install { marker, .. } if host == "odd" => {
            JobResult::Installed(marker.node, Err(SshError::CannotRun("no systemd".into())))
        }
        Errand::Install { marker, secret, .. } => {
            match sim.puppets.iter_mut().find(|puppet| puppet.id == marker.node) {
                Some(puppet) => puppet.powered = true,
                None => _ = sim.join_with(secret, "debian", "x86_64"),
            }
            JobResult::Installed(marker.node, Ok(()))
        }
        Errand::Release { .. } => JobResult::Released(Ok(())),
    };
    sim.act(|engine, now| engine.visited(&access, result, now));
}

/// The last visit to begin is the first to end.
fn finish_all(sim: &mut Sim) {
    while let Some(job) = sim.jobs.pop() {
        finish(sim, job);
    }
    sim.advance(3);
}

fn rack(size: usize, machines: &[&str]) -> Sim {
    let mut sim = Sim::new();
    sim.apply(&fleet(size, machines));
    finish_all(&mut sim);
    sim
}

fn claims(sim: &Sim) -> Vec<String> {
    let nodes = sim.engine.world.nodes.values();
    let mut claims: Vec<_> =
        nodes.map(|node| format!("{}={}", node.name, node.claim.as_ref().unwrap().access.host)).collect();
    claims.sort();
    claims
}

#[test]
fn the_first_free_machines_are_claimed_together_and_no_other_is_visited() {
    let mut sim = Sim::new();
    sim.apply(&fleet(2, &["a", "b", "c"]));
    assert_eq!(sim.jobs.iter().map(|job| job.access.host.as_str()).collect::<Vec<_>>(), ["a", "b"]);
    finish_all(&mut sim);
    assert_eq!(claims(&sim), ["lb-1=a", "lb-2=b"]);
    assert!(!sim.engine.world.machines.contains_key("c"));
}

#[test]
fn names_stay_through_a_restart_a_reordering_and_growth() {
    let mut sim = rack(2, &["a", "b", "c"]);
    sim.restart();
    sim.apply(&fleet(3, &["d", "c", "b", "a"]));
    finish_all(&mut sim);
    assert_eq!(claims(&sim), ["lb-1=a", "lb-2=b", "lb-3=d"]);
}

#[test]
fn too_few_machines_gives_the_reason_for_each() {
    let sim = rack(3, &["down", "theirs", "odd", "arm", "a"]);
    assert_eq!(claims(&sim).len(), 1);
    let (pool, rack) = sim.engine.world.fleet().unwrap().racks().next().unwrap();
    let shortage = Survey::new(&sim.engine.world).shortage(pool, rack).unwrap();
    let expected = [
        "no machines left in pool lb: it has 1 of 3",
        "no route",
        "another fleet, other",
        "no systemd",
        "for aarch64",
        "already claimed",
    ];
    assert_eq!(shortage.lines().count(), expected.len());
    assert!(shortage.lines().zip(expected).all(|(line, part)| line.contains(part)), "{shortage}");
}

#[test]
fn a_crash_in_mid_claim_repeats_the_installation_for_the_same_node_with_the_pinned_key() {
    let mut sim = Sim::new();
    sim.apply(&fleet(1, &["a", "b"]));
    let inspection = sim.jobs.pop().unwrap();
    finish(&mut sim, inspection);
    let id = sim.node("lb-1").id.clone();

    sim.restart();
    let [Job { errand: Errand::Install { marker, .. }, host_keys, .. }] = &sim.jobs[..] else {
        panic!("{:?}", sim.jobs)
    };
    assert_eq!((&marker.node, host_keys.machine.as_deref()), (&id, Some("key of a")));
}

#[test]
fn a_released_machine_can_be_claimed_again_but_one_removed_by_name_waits_for_an_apply() {
    let mut sim = rack(2, &["a", "b"]);
    sim.apply(&fleet(1, &["a", "b"]));
    assert!(matches!(sim.jobs[..], [Job { errand: Errand::Release { keep_files: false, .. }, .. }]));
    sim.restart();
    sim.apply(&fleet(2, &["a", "b"]));
    finish_all(&mut sim);
    assert_eq!(claims(&sim), ["lb-1=a", "lb-2=b"]);

    sim.act(|engine, now| engine.remove("lb-1", true, &author(), now)).unwrap();
    finish_all(&mut sim);
    sim.advance(600);
    assert!(sim.jobs.is_empty());
    sim.apply(&fleet(2, &["a", "b"]));
    finish_all(&mut sim);
    assert_eq!(claims(&sim), ["lb-1=a", "lb-2=b"]);
}

#[test]
fn the_holder_of_a_vip_is_released_only_when_a_healthy_backup_is_online() {
    let mut sim = rack(2, &["a", "b"]);
    (sim.puppet("lb-1").vrrp, sim.puppet("lb-2").vrrp) = (Some((1, false)), Some((1, true)));
    sim.advance(1);
    sim.puppet("lb-1").powered = false;
    sim.advance(1);
    sim.apply(&format!("{}\n[[files]]\nnodes = 'lb-2'\npath = '/a'\ncontent = ''", fleet(1, &["a", "b"])));
    assert_eq!(
        sim.standing("lb-2").reason,
        "leaving pool lb: lb-2 holds VIP 10.0.1.1, and no backup is healthy and online"
    );

    assert!(sim.engine.world.latest().unwrap().1.went_out_whole());

    sim.puppet("lb-1").powered = true;
    sim.advance(3);
    assert_eq!(claims(&sim), ["lb-1=a"]);
}

#[test]
fn dead_agents_are_installed_again_a_few_at_a_time_and_not_in_a_general_outage() {
    let machines: Vec<_> = ('a'..='l').map(String::from).collect();
    let mut sim = rack(12, &machines.iter().map(String::as_str).collect::<Vec<_>>());
    let ids: Vec<_> = sim.engine.world.nodes.keys().cloned().collect();
    sim.puppets[..5].iter_mut().for_each(|puppet| puppet.powered = false);
    sim.advance(600);
    assert!(sim.jobs.is_empty());

    sim.puppets[4].powered = true;
    sim.advance(2);
    assert_eq!(sim.jobs.len(), 3);
    finish_all(&mut sim);
    assert_eq!(sim.engine.world.seen.presence.len(), 12);
    assert_eq!(sim.engine.world.nodes.keys().cloned().collect::<Vec<_>>(), ids);
}

#[test]
fn a_running_agent_that_has_lost_its_identity_joins_again_as_the_same_node() {
    let mut sim = rack(1, &["a"]);
    let before = sim.node("lb-1").clone();
    sim.puppet("lb-1").powered = false;
    sim.until("a look", |sim| !sim.jobs.is_empty());
    let inspection = Inspection {
        host_keys: HostKeys::default(),
        marker: None,
        has_identity: false,
        agent: AgentState::Running,
        arch: "x86_64".parse().unwrap(),
        hostname: "debian".into(),
    };
    let access = sim.jobs.remove(0).access;
    sim.act(|engine, now| engine.visited(&access, JobResult::Inspected(Ok(inspection)), now));
    sim.puppets.clear();
    finish_all(&mut sim);
    assert_eq!((&sim.node("lb-1").id, sim.standing("lb-1").reason.as_str()), (&before.id, ""));
    assert!(sim.engine.world.tombstones.contains_key(&before.key.unwrap().to_string()));
}

#[test]
fn the_key_of_a_claimed_machine_can_be_replaced_by_hand() {
    let mut sim = rack(1, &["a"]);
    let before = sim.node("lb-1").clone();
    let secret = sim.token("lb", |request| (request.name, request.replace) = (Some(before.name.clone()), true));
    let key = sim.join_with(secret, "lb-1", "x86_64").key;
    sim.advance(3);
    let after = sim.node("lb-1");
    assert_eq!((&after.id, &after.claim, after.key), (&before.id, &before.claim, Some(key)));
    assert_eq!(sim.standing("lb-1").reason, "");
}

#[test]
fn a_machine_that_is_gone_for_good_is_tried_until_it_is_forgotten() {
    let mut sim = rack(2, &["a", "b"]);
    sim.apply(&fleet(1, &["a"]));
    let fail = |sim: &mut Sim| {
        let Job { access, .. } = sim.jobs.pop().unwrap();
        let result = JobResult::Released(Err(SshError::Unreachable("no route".into())));
        sim.act(|engine, now| engine.visited(&access, result, now));
    };
    fail(&mut sim);
    sim.until("another attempt", |sim| !sim.jobs.is_empty());
    fail(&mut sim);

    sim.act(|engine, now| engine.abandon("lb-2", &author(), now)).unwrap();
    sim.advance(600);
    assert!(sim.jobs.is_empty());
}

fn with_vip(size: usize) -> String {
    format!("{}\n[vips.front]\npool = 'lb'\naddress = '10.0.0.100/24'", fleet(size, &["a", "b", "c"]))
}

/// Runs for a minute and a half, in which the VIP always has one holder.
fn hold_on(sim: &mut Sim) {
    for _ in 0..30 {
        finish_all(sim);
        assert_eq!(sim.holders_of("front").len(), 1, "{}", sim.trail());
    }
}

#[test]
fn a_replaced_holder_leaves_only_once_its_successor_is_a_peer_and_shrinking_drains_too() {
    let mut sim = Sim::new();
    sim.apply(&with_vip(2));
    (0..3).for_each(|_| finish_all(&mut sim));
    let holder = sim.holders_of("front").remove(0);
    sim.act(|engine, now| engine.replace(&holder, &author(), now)).unwrap();
    sim.until("a visit", |sim| !sim.jobs.is_empty());
    while sim.engine.node_named(&holder).is_ok_and(|node| !node.leaving) {
        assert_eq!(sim.holders_of("front"), [&*holder]);
        finish_all(&mut sim);
    }
    assert_eq!(sim.peers_of("front").len(), 3);
    hold_on(&mut sim);
    assert!(claims(&sim).len() == 2 && claims(&sim).contains(&"lb-3=c".to_owned()), "{}", sim.trail());
    let refusal = sim.act(|engine, now| engine.replace("lb-3", &author(), now)).unwrap_err();
    assert!(refusal.to_string().contains("no spare machine"));

    sim.apply(&with_vip(1));
    hold_on(&mut sim);
    assert_eq!((claims(&sim).len(), sim.trail().matches("is drained before it leaves").count()), (1, 2));
    assert_eq!(sim.engine.world.rosters["front"].addresses().len(), 1);
}

#[test]
fn a_cloud_machine_whose_image_runs_no_user_data_gets_its_agent_over_ssh() {
    let fleet = |size: usize| {
        format!(
            "[providers.sky]\nkind = 'hetzner'\ntoken = {{ secret = 'sky' }}\n[pools.web]\nprovider = 'sky'\nsize = {size}
            type = 'cx22'\nimage = 'bare'\nzones = ['fsn1']\nssh_keys = ['ops']\nssh = {{ bootstrap_key = 'key' }}"
        )
    };
    let mut sim = Sim::new();
    sim.cloud.is_firewalled = true;
    sim.act(|engine, now| engine.set_secret(&"sky".parse().unwrap(), b"cloud-token", &author(), now)).unwrap();
    sim.apply(&fleet(1));
    sim.until("a visit", |sim| !sim.jobs.is_empty());
    let job = sim.jobs.remove(0);
    sim.act(|engine, now| {
        engine.visited(&job.access, JobResult::Inspected(Err(SshError::Unreachable("booting".into()))), now)
    });
    (0..5).for_each(|_| finish_all(&mut sim));
    assert_eq!(sim.standing("web-1").reason, "");
    assert!(sim.plan(&fleet(1)).changes.is_empty());

    let proposal = sim.proposal(&fleet(0));
    sim.submit(proposal, None, false, true).unwrap();
    sim.until("its end", |sim| sim.cloud.servers.is_empty());
    assert!(sim.jobs.is_empty() && sim.engine.world.machines.is_empty(), "its address will be another machine's");
}

#[test]
fn a_holder_stays_until_a_pool_of_all_new_machines_can_take_the_vip() {
    let mut sim = Sim::new();
    sim.apply(&with_vip(2));
    (0..3).for_each(|_| finish_all(&mut sim));
    sim.apply(&with_vip(2).replace(r#"["a", "b", "c"]"#, r#"["d", "e"]"#));
    sim.advance(300);
    assert_eq!(sim.holders_of("front").len(), 1, "{}", sim.trail());
    hold_on(&mut sim);
    assert!(claims(&sim).iter().all(|claim| claim.ends_with(['d', 'e'])), "{}", sim.trail());
}
