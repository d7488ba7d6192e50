//! Muster's client for one simulated account, with no coordinator around it.

use std::fmt::Debug;

use muster::providers::cloud::{self as api, Client, CloudError, CloudPool, Order, Server, ServerState, Shape};
use muster_shared::names::NodeId;
use muster_tests::cloud::{Cloud, NETWORK, PUBLIC_KEY, SSH_KEY, Simulator};
use muster_tests::wait_for_some;
use serde_json::json;

pub const FLEET: &str = "aaaaaaaaaaaa";

pub struct Account {
    pub cloud: Simulator,
    pub client: Client,
    runtime: tokio::runtime::Runtime,
}

fn settings(simulator: &Simulator) -> api::Account {
    let second = json!({ "secs": 1, "nanos": 0 });
    let account = json!({
        "name": "c", "cloud": simulator.cloud.kind(), "endpoint": simulator.endpoint(), "credentials": { "named": "c" },
        "poll_interval": second, "ready_timeout": second, "shutdown_timeout": second,
    });
    serde_json::from_value(account).unwrap()
}

impl Account {
    pub fn open(cloud: Cloud) -> Self {
        let simulator = Simulator::start(cloud);
        let client = Client::new(&settings(&simulator), cloud.token(), FLEET).unwrap();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        Self { cloud: simulator, client, runtime }
    }

    /// As after a restart of the coordinator.
    pub fn forget(&mut self) {
        self.client = Client::new(&settings(&self.cloud), self.cloud.cloud.token(), FLEET).unwrap();
    }

    pub fn run<T>(&self, call: impl Future<Output = T>) -> T {
        self.runtime.block_on(call)
    }

    pub fn order(&self, number: u8) -> Order {
        let cloud = self.cloud.cloud;
        let mut shape = Shape { image: cloud.images()[0].to_owned(), ..Shape::default() };
        shape.ssh_keys.push(if cloud == Cloud::Cloudscale { PUBLIC_KEY } else { SSH_KEY }.to_owned());
        if cloud == Cloud::Ibm {
            (shape.cpus, shape.memory_mb, shape.domain) = (Some(2), Some(2048), Some("fleet.test".to_owned()));
        } else {
            (shape.machine_type, shape.network) = (Some(cloud.types()[0].to_owned()), Some(NETWORK.to_owned()));
        }
        shape.volume_size_gb = (cloud == Cloud::Cloudscale).then_some(20);
        Order {
            node: NodeId::from_bytes([number; 6]),
            name: format!("web-{number}").parse().unwrap(),
            pool: "web_".parse().unwrap(),
            zone: cloud.zones()[1].parse().unwrap(),
            shape,
            apart: false,
            user_data: Some("#!/bin/sh\n".to_owned()),
        }
    }

    pub fn verify(&self, order: Order) -> Result<(), CloudError> {
        let (account, zones) = (settings(&self.cloud), [order.zone].into());
        self.run(self.client.verify(&CloudPool {
            account,
            size: 1,
            zones,
            shape: order.shape,
            user_data: None,
            ssh: None,
        }))
    }

    pub fn create(&self, number: u8) -> Result<Server, CloudError> {
        self.run(self.client.create(&self.order(number)))
    }

    pub fn servers(&self) -> Result<Vec<Server>, CloudError> {
        self.run(self.client.servers())
    }

    /// Polls until there are `count` servers, all in this state.
    #[track_caller]
    pub fn wait_for(&self, count: usize, state: &ServerState) -> Vec<Server> {
        let fit = |servers: &Vec<Server>| servers.len() == count && servers.iter().all(|server| server.state == *state);
        wait_for_some(&format!("{count} servers to be {state:?}"), || self.servers().ok().filter(fit))
    }
}

#[track_caller]
pub fn assert_permanent<T: Debug>(result: Result<T, CloudError>, cause: &str) {
    assert!(matches!(&result, Err(CloudError::Permanent(why)) if why.contains(cause)), "{result:?} is not {cause:?}");
}

#[track_caller]
pub fn assert_passing<T: Debug>(result: Result<T, CloudError>) {
    assert!(matches!(result, Err(CloudError::Passing { .. })), "{result:?}");
}

#[track_caller]
pub fn assert_unknown<T: Debug>(result: Result<T, CloudError>) {
    assert!(matches!(result, Err(CloudError::Unknown(_))), "{result:?}");
}
