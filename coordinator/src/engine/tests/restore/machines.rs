//! What a restore, or an empty state directory, does to racks and clouds.

use muster_shared::blob::Hash;
use muster_shared::names::NodeId;

use super::super::clouds::{destroy, fleet, grown, ready};
use super::super::sim::{CA, Sim, author};
use super::*;
use crate::engine::{Errand, Job, JobResult};
use crate::providers::ssh::{AgentState, HostKeys, Inspection, Marker};

const FLOATING: &str = "[vips.front]\npool = 'web'\nkind = 'floating'\n";

fn servers(sim: &Sim) -> Vec<String> {
    sim.cloud.servers.iter().map(|guest| guest.server.id.to_string()).collect()
}

#[test]
fn servers_and_addresses_that_were_made_since_are_neither_deleted_nor_made_again() {
    let mut sim = grown(1, "");
    let backup = sim.backup();
    sim.apply(&fleet(3, "old", FLOATING));
    sim.until("three", |sim| ready(sim) == 3 && sim.peers_of("front").len() == 3);
    sim.advance(60);
    let before = (servers(&sim), sim.cloud.addresses.clone());

    sim.restore(&backup);
    sim.advance(600);
    ["web-2", "web-3"].into_iter().for_each(|name| sim.approve(name));
    let proposal = sim.proposal(&fleet(1, "old", ""));
    assert!(sim.submit(proposal, None, false, false).unwrap_err().to_string().contains("--allow-destroy"));
    sim.roll_out(&fleet(3, "old", FLOATING));
    sim.advance(600);
    assert_eq!(((servers(&sim), sim.cloud.addresses.clone()), sim.cloud.created), (before, 3));
    assert_eq!((sim.stages(), sim.holders_of("front").len()), (vec![Stage::Converged; 3], 1), "{}", sim.trail());
}

#[test]
fn the_old_file_deletes_no_server_that_waits_for_approval() {
    let mut sim = grown(1, "");
    let backup = sim.backup();
    sim.apply(&fleet(2, "old", ""));
    sim.until("two", |sim| ready(sim) == 2);
    sim.restore(&backup);
    sim.advance(60);
    let proposal = sim.proposal(&fleet(1, "old", ""));
    sim.submit(proposal, None, false, true).unwrap();
    sim.advance(600);
    assert_eq!((servers(&sim).len(), sim.cloud.created), (2, 2));
}

#[test]
fn a_server_whose_agent_is_silent_keeps_its_pool_from_ordering_until_it_is_forgotten() {
    let mut sim = grown(1, "");
    let backup = sim.backup();
    sim.apply(&fleet(2, "old", ""));
    sim.until("two", |sim| ready(sim) == 2);
    sim.puppet("web-2").powered = false;
    sim.restore(&backup);
    sim.apply(&fleet(2, "old", ""));
    sim.advance(600);
    assert_eq!(sim.cloud.created, 2);
    let why = crate::plan::cloud::strays::stoppage(&sim.engine.world, &"web".parse().unwrap()).unwrap();
    assert!(why.contains("web-2 may be its own"), "{why}");
    sim.act(|engine, now| engine.abandon("web-2", &author(), now)).unwrap();
    sim.until("another", |sim| ready(sim) == 2);
    assert_eq!(servers(&sim).len(), 3);
}

#[test]
fn servers_that_replaced_the_backups_are_not_replaced_again() {
    let mut sim = grown(2, "");
    let backup = sim.backup();
    destroy(&mut sim, &fleet(2, "new", ""));
    sim.until("new ones", |sim| sim.cloud.servers.iter().map(|guest| guest.image.as_str()).eq(["new"; 2]));
    sim.advance(120);
    let before = servers(&sim);
    sim.restore(&backup);
    sim.advance(300);
    sim.names(|_| true).iter().for_each(|name| sim.approve(name));
    sim.roll_out(&fleet(2, "new", ""));
    sim.advance(600);
    assert_eq!((servers(&sim), sim.stages()), (before, vec![Stage::Converged; 2]), "{}", sim.trail());
}

#[test]
fn an_order_that_was_pending_in_the_backup_finds_its_server() {
    let mut sim = grown(1, "");
    sim.apply(&fleet(2, "old", ""));
    let backup = sim.backup();
    sim.until("two", |sim| ready(sim) == 2);
    sim.restore(&backup);
    sim.advance(60);
    sim.roll_out(&fleet(2, "old", ""));
    sim.advance(600);
    assert_eq!((sim.cloud.created, ready(&sim), sim.stages()), (2, 2, vec![Stage::Converged; 2]));
}

#[test]
fn a_deletion_or_release_that_was_pending_in_the_backup_is_not_carried_out() {
    let mut sim = grown(2, FLOATING);
    sim.cloud.is_down = true;
    destroy(&mut sim, &fleet(1, "old", FLOATING));
    sim.until("the deletion", |sim| sim.engine.world.servers.values().any(|server| server.is_being_removed()));
    // As if the address had been made a moment ago, and another by a repeated call.
    let (vip, account) = ("front".parse().unwrap(), sim.engine.world.servers.values().next().unwrap().account.clone());
    sim.cloud.addresses.push(crate::providers::cloud::FloatingIp {
        address: [198, 51, 100, 250].into(),
        ..sim.cloud.addresses[0].clone()
    });
    sim.engine.world.floating_ips.update(&vip, |record| record.unswept.push(account));
    sim.store.commit(sim.engine.world.take_writes().unwrap()).unwrap();
    sim.cloud.calls.clear();
    sim.restore(&sim.backup());
    sim.cloud.is_down = false;
    sim.advance(600);
    assert_eq!((servers(&sim).len(), sim.cloud.addresses.len()), (2, 2));
    sim.roll_out(&fleet(1, "old", FLOATING));
    sim.advance(600);
    assert_eq!((servers(&sim).len(), sim.cloud.addresses.len(), sim.cloud.created), (2, 2, 2));
}

/// Machines that remember their markers.
#[derive(Default)]
struct Rack {
    markers: BTreeMap<String, Marker>,
    /// Each installation and release.
    changes: Vec<String>,
    down: Vec<&'static str>,
    /// Their agents do not run.
    dead: Vec<&'static str>,
}

impl Rack {
    fn serve(&mut self, sim: &mut Sim, seconds: u64) {
        for _ in 0..seconds {
            while let Some(Job { access, errand, .. }) = sim.jobs.pop() {
                let result = self.answer(sim, &access.host, errand);
                sim.act(|engine, now| engine.visited(&access, result, now));
            }
            sim.advance(1);
        }
    }

    fn answer(&mut self, sim: &mut Sim, host: &str, errand: Errand) -> JobResult {
        match errand {
            Errand::Inspect if self.down.contains(&host) => {
                JobResult::Inspected(Err(crate::providers::ssh::SshError::Unreachable("no route".into())))
            }
            Errand::Inspect => JobResult::Inspected(Ok(Inspection {
                host_keys: HostKeys { machine: Some(host.to_owned()), jump: None },
                marker: self.markers.get(host).cloned(),
                has_identity: self.markers.contains_key(host),
                agent: if self.markers.contains_key(host) && !self.dead.contains(&host) {
                    AgentState::Running
                } else {
                    AgentState::Missing
                },
                arch: "x86_64".parse().unwrap(),
                hostname: "debian".into(),
            })),
            Errand::Install { marker, secret, .. } => {
                self.changes.push(format!("install {host}"));
                self.markers.insert(host.to_owned(), marker.clone());
                match sim.puppets.iter_mut().find(|puppet| puppet.id == marker.node) {
                    Some(puppet) => puppet.powered = true,
                    None => _ = sim.join_with(secret, "debian", "x86_64"),
                }
                JobResult::Installed(marker.node, Ok(()))
            }
            Errand::Release { .. } => {
                self.changes.push(format!("release {host}"));
                self.markers.remove(host);
                JobResult::Released(Ok(()))
            }
        }
    }
}

fn racked(size: usize) -> String {
    super::super::racks::fleet(size, &["a", "b", "c", "d"])
}

#[test]
fn a_machine_that_was_claimed_since_is_tied_to_its_node_again_and_no_spare_is_claimed_for_it() {
    let (mut sim, mut rack) = (Sim::new(), Rack::default());
    sim.apply(&racked(1));
    rack.serve(&mut sim, 40);
    let backup = sim.backup();
    rack.down = vec!["b"];
    sim.apply(&racked(2));
    rack.serve(&mut sim, 40);
    assert_eq!(std::mem::take(&mut rack.changes), ["install a", "install c"]);

    rack.down.clear();
    sim.restore(&backup);
    rack.serve(&mut sim, 60);
    sim.apply(&racked(1));
    rack.serve(&mut sim, 60);
    sim.approve("lb-2");
    sim.apply(&racked(2));
    rack.serve(&mut sim, 300);
    assert_eq!((rack.changes, sim.stages()), (Vec::new(), vec![Stage::Converged; 2]));
    assert_eq!(sim.node("lb-2").claim.as_ref().unwrap().access.host, "c");
}

#[test]
fn a_machine_that_was_released_since_is_not_reinstalled_and_one_claimed_again_is_not_cleaned() {
    let (mut sim, mut rack) = (Sim::new(), Rack::default());
    sim.apply(&racked(4));
    rack.serve(&mut sim, 40);
    sim.act(|engine, now| engine.remove("lb-1", false, &author(), now)).unwrap();
    let backup = sim.backup();
    rack.serve(&mut sim, 5);
    sim.apply(&racked(4));
    rack.serve(&mut sim, 40);
    sim.act(|engine, now| engine.remove("lb-4", false, &author(), now)).unwrap();
    rack.serve(&mut sim, 5);
    assert_eq!(std::mem::take(&mut rack.changes)[4..], ["release a", "install a", "release d"]);

    sim.restore(&backup);
    rack.serve(&mut sim, 60);
    sim.approve("lb-1");
    sim.apply(&racked(4));
    rack.serve(&mut sim, 600);
    assert_eq!(rack.changes, [""; 0]);
    assert!(sim.standing("lb-4").reason.contains("`muster node remove lb-4`"));
}

#[test]
fn no_spare_is_claimed_for_a_node_whose_machine_ssh_cannot_find_and_a_dead_agent_is_put_back() {
    let (mut sim, mut rack) = (Sim::new(), Rack::default());
    sim.apply(&racked(1));
    rack.serve(&mut sim, 40);
    let backup = sim.backup();
    sim.apply(&racked(2));
    rack.serve(&mut sim, 40);
    (rack.changes, rack.down, rack.dead) = (Vec::new(), vec!["b"], vec!["a"]);
    sim.puppet("lb-1").powered = false;

    sim.restore(&backup);
    rack.serve(&mut sim, 100);
    sim.approve("lb-2");
    assert_eq!(rack.changes, [""; 0]);
    sim.apply(&racked(2));
    rack.serve(&mut sim, 300);
    assert_eq!(rack.changes, ["install a"]);
}

#[test]
fn an_empty_coordinator_that_meets_its_own_fleets_name_claims_no_spare_machine() {
    let theirs = Marker { fleet: "sim".parse().unwrap(), ca: Hash([1; 32]), node: NodeId::from_bytes([1; 6]) };
    assert_ne!(theirs.ca, CA);
    for taken in ["a", "b"] {
        let (mut sim, mut rack) = (Sim::new(), Rack::default());
        rack.markers.insert(taken.into(), theirs.clone());
        for _ in 0..2 {
            sim.apply(&racked(2));
            rack.serve(&mut sim, 400);
        }
        assert_eq!(rack.changes, [""; 0]);
        assert!(recovery::problems(&sim.engine.world)[0].contains("wrong state directory"));

        // Without that machine, the file is one of a fleet that only shares the name.
        sim.apply(&super::super::racks::fleet(2, &["c", "d"]));
        rack.serve(&mut sim, 10);
        assert_eq!(rack.changes.len(), 2);
    }
}

#[test]
fn an_empty_coordinator_that_another_cas_agents_call_gets_no_machines_unless_told_to() {
    let mut sim = super::super::clouds::sim();
    sim.act(|engine, _| engine.distrusted_by([10, 0, 0, 7].into()));
    assert!(sim.said_in_plan(&fleet(2, "old", "")).contains("10.0.0.7"));
    destroy(&mut sim, &fleet(2, "old", ""));
    sim.until("two", |sim| ready(sim) == 2);
    assert_eq!(recovery::problems(&sim.engine.world), [""; 0]);
}
