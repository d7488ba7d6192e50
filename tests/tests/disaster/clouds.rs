//! Restores and wrong credentials before a simulated cloud, whose servers boot real agents.

use muster_tests::cloud::{Call, Cloud, Simulator};
use muster_tests::{Agent, Coordinator, run_with_input, wait_for};

use crate::restore;

pub fn site(kind: Cloud) -> (Simulator, Coordinator) {
    let (cloud, coordinator) = (Simulator::start(kind), Coordinator::start());
    let build = coordinator.build().clone();
    cloud.on_boot(move |server| {
        let mut lines = server.user_data.as_deref().unwrap().lines().skip_while(|line| !line.ends_with("<<'TOKEN'"));
        Agent::start(&build, lines.nth(1).unwrap())
    });
    coordinator.set_secret("c", kind.token());
    (cloud, coordinator)
}

pub fn fleet(cloud: &Simulator, coordinator: &Coordinator, size: usize) -> String {
    let (provider, address, pool) = (cloud.provider("c"), coordinator.address(), cloud.pool("web", "c", size));
    format!("name = 'test'\nrollout.soak = '0s'\n{provider}join_address = '{address}'\n{pool}")
}

/// cloudscale would make a second server of one name.
#[test]
fn a_server_and_a_floating_ip_from_after_the_backup_are_neither_deleted_nor_made_again() {
    let (cloud, mut coordinator) = site(Cloud::Cloudscale);
    let small = fleet(&cloud, &coordinator, 1);
    let grown = fleet(&cloud, &coordinator, 2) + "[vips.front]\npool = 'web'\nkind = 'floating'\n";
    coordinator.apply(&small);
    coordinator.run(&["backup", "small"]).ok();
    coordinator.apply(&grown);

    restore(&mut coordinator, "small");
    coordinator.wait_for_node("web-1", "call", |node| node.online);
    coordinator
        .wait_for_node("web-2", "be tied to its server", |node| node.online && node.json["lifecycle"] == "ready");
    coordinator.run(&["node", "approve", "web-2"]).ok();
    coordinator.try_apply(&small, &[]).fails(1).says("--allow-destroy");
    coordinator.apply(&grown);
    coordinator.wait_until_converged(2);
    wait_for("the address", || coordinator.run(&["vips"]).ok().contains(&cloud.addresses()[0].ip.to_string()));
    let calls = [Call::Create, Call::CreateAddress, Call::ShutDown, Call::Delete, Call::ReleaseAddress];
    assert_eq!(calls.map(|call| cloud.count(call)), [2, 1, 0, 0, 0]);
}

#[test]
fn a_token_for_another_project_is_refused_and_one_for_the_same_is_taken() {
    for kind in Cloud::ALL {
        let (cloud, coordinator) = site(kind);
        coordinator.apply(&fleet(&cloud, &coordinator, 1));
        cloud.set(|quirks| quirks.elsewhere.push("other:project".into()));
        let set = run_with_input(&mut coordinator.command(&["secret", "set", "c"]), "other:project");
        set.fails(1).says("do not see").says(&kind.provider_id(cloud.servers()[0].id));
        assert_eq!(coordinator.run(&["secret", "list", "--json"]).json()[0]["version"], 1);
        coordinator.set_secret("c", kind.vip_token());
    }
}
