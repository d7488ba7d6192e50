//! Packages, services, sysctls and the firewall on real hosts.

mod apt;
mod dnf;
mod firewall;
pub mod repository;

use muster_tests::lab::Host;
use muster_tests::{Build, Coordinator};

/// A fleet with the pools web and lb, and no soak. `rest` begins in the table of web.
fn fleet(rest: &str) -> String {
    format!("name = 'test'\n[rollout]\nsoak = '0s'\n[pools.lb]\n[pools.web]\n{rest}")
}

/// As `POOL-1`.
pub fn join(coordinator: &Coordinator, host: &Host, pool: &str) {
    host.upload(&Build::current().agent(), "/root/muster-agent");
    let token = coordinator.join_token(pool, &["--name", &format!("{pool}-1")]);
    host.sh(&format!("/root/muster-agent install --join {token}"));
}
