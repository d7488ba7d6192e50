//! A real coordinator before a simulated cloud, whose servers boot real confined agents.

use muster_tests::cloud::{Cloud, Phase, Quirks, Server, Simulator, Strangers};
use muster_tests::{Agent, Coordinator, Ran, wait_for};

pub struct Site {
    pub cloud: Simulator,
    pub coordinator: Coordinator,
    strangers: Strangers,
    /// More keys for the provider.
    pub settings: String,
}

/// Makes the cloud's servers join with the token in their user data, and gives the coordinator the cloud's token.
pub fn connect(cloud: &Simulator, coordinator: &Coordinator, provider: &str) {
    let build = coordinator.build().clone();
    cloud.on_boot(move |server| {
        let mut lines = server.user_data.as_deref().unwrap().lines().skip_while(|line| !line.ends_with("<<'TOKEN'"));
        Agent::start(&build, lines.nth(1).expect("the user data has no token"))
    });
    coordinator.set_secret(provider, cloud.cloud.token());
}

pub fn provider(cloud: &Simulator, coordinator: &Coordinator, name: &str) -> String {
    format!("{}join_address = '{}'\n", cloud.provider(name), coordinator.address())
}

impl Site {
    /// The cloud is as awkward as it may be, and has other people's things in it.
    pub fn start(cloud: Cloud) -> Self {
        let (simulator, coordinator) = (Simulator::start(cloud), Coordinator::start());
        simulator.set(Quirks::harden);
        // Only Hetzner keeps two servers from having one name.
        let strangers = simulator.add_strangers(&[if cloud == Cloud::Hetzner { "bystander" } else { "web-1" }]);
        connect(&simulator, &coordinator, "c");
        Self { cloud: simulator, coordinator, strangers, settings: String::new() }
    }

    /// The pool `web`, and then `more`.
    pub fn fleet(&self, size: usize, more: &str) -> String {
        let (provider, pool) = (provider(&self.cloud, &self.coordinator, "c"), self.cloud.pool("web", "c", size));
        format!("name = 'test'\nrollout.soak = '0s'\n{provider}{}\n{pool}{more}", self.settings)
    }

    #[track_caller]
    pub fn resize(&self, size: usize) {
        self.coordinator.try_apply(&self.fleet(size, ""), &["--allow-destroy"]).ok();
        self.settle(size);
    }

    /// Applies, and waits for nothing.
    #[track_caller]
    pub fn submit(&self, fleet: &str) {
        self.coordinator.try_apply(fleet, &["--allow-destroy", "--wait", "none"]).ok();
    }

    #[track_caller]
    pub fn plan(&self, fleet: &str) -> Ran {
        self.coordinator.write("fleet.toml", fleet);
        self.coordinator.run(&["plan", "fleet.toml", "--exit-code"])
    }

    /// Waits until there are `size` ready nodes and as many servers, and checks that they are the same.
    #[track_caller]
    pub fn settle(&self, size: usize) -> Vec<Server> {
        wait_for(&format!("{size} servers, each with a ready node"), || {
            self.cloud.servers().len() == size && {
                let nodes = self.coordinator.nodes();
                nodes.len() == size && nodes.iter().all(|node| node.converged && node.json["lifecycle"] == "ready")
            }
        });
        let servers = self.cloud.servers();
        for server in &servers {
            let shown = self.coordinator.show(&server.name);
            assert_eq!(shown["provider_id"], self.cloud.cloud.provider_id(server.id));
            assert_eq!(shown["zone"], server.zone);
        }
        self.strangers.assert_untouched(&self.cloud);
        servers
    }

    /// Gives the reason.
    #[track_caller]
    pub fn wait_for_failure(&self, name: &str) -> String {
        self.coordinator.wait_for_node(name, "fail", |node| node.json["lifecycle"] == "failed").reason.unwrap()
    }

    pub fn delete_behind_our_back(&self, id: i64) {
        self.cloud.state().server(id).unwrap().phase = Phase::Gone;
    }
}
