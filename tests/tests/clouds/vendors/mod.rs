//! Each vendor's own client does what Muster does, so that a simulator is the cloud's API and not our guess.

use std::process::Command;

use muster_tests::cloud::{Call, Cloud, Phase, Simulator};
use muster_tests::{repository, run};

in_every_cloud!(the_vendors_client_completes_the_lifecycle);

fn the_vendors_client_completes_the_lifecycle(cloud: Cloud) {
    let target = std::env::current_exe().unwrap().ancestors().nth(3).unwrap().to_owned();
    let python = target.join("vendor-clients/bin/python");
    assert!(python.exists(), "{} is missing; scripts/vendor-clients installs it", python.display());
    let simulator = Simulator::start(cloud);
    simulator.set(|quirks| quirks.page_size = 3);
    let strangers = simulator.add_strangers(&["bystander"]);
    let home = tempfile::tempdir().unwrap();

    let mut command = Command::new(python);
    command.env_clear().env("HOME", home.path()).current_dir(home.path());
    command.arg("-I").arg(repository().join("tests/tests/clouds/vendors/lifecycle.py"));
    run(command.args([cloud.kind(), &simulator.endpoint(), cloud.token()])).ok();

    strangers.assert_untouched(&simulator);
    assert!(simulator.count(Call::MoveAddress) >= 2 && simulator.addresses().is_empty());
    let state = simulator.state();
    let made: Vec<_> = state.servers.iter().filter(|server| !server.is_stranger).collect();
    assert_eq!((made.len(), state.groups.len()), (4, 1));
    for server in made {
        let expected = (Phase::Gone, Some("#!/bin/sh\necho Zürich\n"), 1);
        assert_eq!((server.phase, server.user_data.as_deref(), server.ssh_keys), expected);
    }
}
