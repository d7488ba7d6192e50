//! What Prometheus is told.

use muster_shared::report::{Status, VrrpState, VrrpStatus};

use super::sim::{Sim, author};
use crate::engine::Report;
use crate::metrics::Sheet;

#[test]
fn no_node_can_swell_or_break_the_metrics() {
    let mut sim = Sim::converged("[pools.web]", &[("web", 30)]);
    let (id, session) = (sim.puppets[0].id.clone(), sim.puppets[0].session.unwrap());
    let instance = |number: u32| VrrpStatus {
        instance: "a\"} 1\\".into(),
        router_id: None,
        addresses: vec![std::net::Ipv4Addr::from((11 << 24) + number).into()],
        state: VrrpState::Master,
        drainable: false,
        problem: None,
        repairs: 0,
    };
    let status = Status { vrrp: (0..600).map(instance).collect(), ..Status::default() };
    sim.act(|engine, now| engine.report(&id, session, Report::Status(status).tamed(), now));
    (sim.puppets[1].vrrp, sim.puppets[2].vrrp) = (Some((7, true)), Some((7, false)));
    sim.live(1);
    sim.live(2);
    for puppet in &sim.puppets {
        let commit = format!("c{}", puppet.id).parse().unwrap();
        sim.engine.update_node(&puppet.id, |node| node.build.as_mut().unwrap().commit = commit);
    }
    let sheet = Sheet::of_fleet(&sim.engine).to_string();
    let count = |start: &str| sheet.lines().filter(|line| line.starts_with(start)).count();
    assert_eq!((count("muster_nodes_by_commit{"), count(r#"muster_vip_masters{vip="a\"} 1\\",address="#)), (21, 499));
    assert_eq!(count("muster_vip_masters{"), 500, "the VIP of two other nodes is among them");
    for line in [
        r#"muster_nodes_by_commit{commit="one"} 0"#,
        r#"muster_nodes_by_commit{commit="(other)"} 11"#,
        r#"muster_vips{state="ok"} 601"#,
    ] {
        assert_eq!(count(line), 1, "{line}");
    }
}

#[test]
fn a_drained_node_that_is_off_is_not_missing_nor_is_one_that_has_yet_to_call() {
    let vip = "[vips.front]\npool = 'lb'\naddress = '10.0.0.100/24'\n";
    let service = "[vips.front.services.web]\nport = 80\nbackends = { pools = ['web'], port = 8080 }";
    let mut sim = Sim::converged(&format!("[pools.lb]\n[pools.web]\n{vip}{service}"), &[("lb", 2), ("web", 3)]);
    let expect = |sim: &Sim, lines: &[&str]| {
        let sheet = Sheet::of_fleet(&sim.engine).to_string();
        lines.iter().for_each(|line| assert!(sheet.lines().any(|own| own == *line), "{line}\n{sheet}"));
    };
    sim.restart();
    expect(&sim, &[r#"muster_nodes{pool="web",state="unknown"} 3"#, r#"muster_nodes_missing{pool="web"} 0"#]);
    expect(&sim, &[r#"muster_nodes_healthy{pool="web"} 0"#, r#"muster_nodes_unhealthy{pool="web"} 0"#]);
    expect(&sim, &[r#"muster_vips{state="unknown"} 1"#, r#"muster_vips{state="ok"} 0"#]);
    sim.advance(10);
    expect(&sim, &[r#"muster_nodes_healthy{pool="web"} 3"#, r#"muster_vips{state="ok"} 1"#]);
    sim.act(|engine, now| engine.drain("web-1", &author(), now)).unwrap();
    sim.advance(20);
    (sim.puppet("web-1").powered, sim.puppet("web-2").powered) = (false, false);
    sim.advance(5);
    expect(
        &sim,
        &[
            r#"muster_nodes{pool="web",state="offline"} 2"#,
            r#"muster_nodes_missing{pool="web"} 1"#,
            r#"muster_nodes_drained{pool="web"} 1"#,
            r#"muster_vip_backends{vip="front",address="10.0.0.100",service="web",state="up"} 1"#,
        ],
    );
}
