//! A cloud in memory, with no unique names: whatever is ordered twice is there twice.

use muster_shared::names::NodeId;
use muster_shared::token::Secret;

use super::sim::Sim;
use crate::engine::{Call, CloudAnswer, CloudJob, Listing};
use crate::providers::cloud::{CloudError, FloatingIp, Server, ServerState};
use crate::world::Lifecycle;

#[derive(Default)]
pub struct Sky {
    pub calls: Vec<CloudJob>,
    pub servers: Vec<Guest>,
    pub addresses: Vec<FloatingIp>,
    /// What the next creates end in. After `Unknown`, the server is there all the same.
    pub create_errors: Vec<CloudError>,
    pub is_down: bool,
    pub ignores_shutdown: bool,
    /// Its machines never call.
    pub is_firewalled: bool,
    /// Seconds before a new server is listed.
    pub lag: u64,
    pub created: usize,
    pub requests: usize,
    pub forced: usize,
}

pub struct Guest {
    pub server: Server,
    pub image: String,
    created_at: u64,
    token: Option<Secret>,
}

impl Sim {
    /// The coordinator has died. What it had sent happens, and nobody hears the answer.
    pub fn lose_calls(&mut self) {
        std::mem::take(&mut self.cloud.calls).into_iter().for_each(|job| drop(self.carry_out(job.call)));
    }

    pub fn answer_calls(&mut self) {
        for at in 0..self.cloud.servers.len() {
            let guest = &mut self.cloud.servers[at];
            if self.clock == guest.created_at + 20 {
                guest.server.state = ServerState::Running;
            }
            let is_up = guest.server.state == ServerState::Running && !self.cloud.is_firewalled;
            if let Some(token) =
                guest.token.take_if(|_| is_up).filter(|token| self.engine.world.join_tokens.contains_key(&token.hash()))
            {
                self.join_with(token, "", "x86_64");
            }
        }
        for CloudJob { account, call, .. } in std::mem::take(&mut self.cloud.calls) {
            let answer = self.carry_out(call);
            self.act(|engine, now| engine.cloud_answered(&account, answer, now));
        }
    }

    /// Deletes a node's server, and so ends its agent.
    pub fn wipe(&mut self, node: &NodeId) {
        self.cloud.servers.retain(|guest| guest.server.node != *node);
        self.puppets.iter_mut().filter(|puppet| puppet.id == *node).for_each(|puppet| puppet.powered = false);
    }

    fn carry_out(&mut self, call: Call) -> CloudAnswer {
        let (sky, clock) = (&mut self.cloud, self.clock);
        sky.requests += 1;
        let up = if sky.is_down { Err(CloudError::Passing { why: "503".into(), retry_after: None }) } else { Ok(()) };
        match call {
            Call::List { began, expected, .. } => CloudAnswer::Listed(up.map(|()| {
                let listed = sky
                    .servers
                    .iter()
                    .filter(|guest| clock >= guest.created_at + sky.lag || expected.contains(&guest.server.id));
                Listing {
                    began,
                    servers: listed.map(|guest| guest.server.clone()).collect(),
                    addresses: Some(sky.addresses.clone()),
                }
            })),
            Call::Create { order, bootstrap } => {
                let error = up.err().or_else(|| sky.create_errors.pop());
                let server = Server {
                    id: format!("hcloud://{}", sky.created + 1).try_into().unwrap(),
                    node: order.node.clone(),
                    name: order.name.to_string(),
                    state: ServerState::Busy("initializing".into()),
                    zone: Some(order.zone.to_string()),
                    region: Some("eu".into()),
                    public: Some([192, 0, 2, sky.created as u8].into()),
                    private: None,
                    network: order.shape.network.as_ref().map(|_| 77),
                    host_key: None,
                };
                if matches!(error, None | Some(CloudError::Unknown(_))) {
                    sky.created += 1;
                    sky.servers.push(Guest {
                        server: server.clone(),
                        image: order.shape.image,
                        created_at: clock,
                        token: Some(bootstrap.secret),
                    });
                }
                CloudAnswer::Created {
                    node: order.node,
                    token: bootstrap.secret.hash(),
                    result: error.map_or(Ok(server), Err),
                }
            }
            Call::ShutDown(node, id) => {
                let heeding =
                    sky.servers.iter_mut().filter(|guest| guest.server.id == id && up.is_ok() && !sky.ignores_shutdown);
                heeding.for_each(|guest| guest.server.state = ServerState::Off);
                CloudAnswer::Stopped { node, lifecycle: Lifecycle::ShuttingDown, result: up }
            }
            Call::Delete { node, id, power_off } => {
                sky.forced += usize::from(power_off);
                sky.servers.retain(|guest| guest.server.id != id || up.is_err());
                CloudAnswer::Stopped { node, lifecycle: Lifecycle::Deleting, result: up }
            }
            Call::DeleteDuplicate(_, id) => {
                sky.servers.retain(|guest| guest.server.id != id || up.is_err());
                CloudAnswer::DuplicateDeleted(id, up)
            }
            Call::Acquire(vip, source) => {
                let is_meant = |ip: &&FloatingIp| {
                    source.adopt.as_ref().map_or(ip.made_for.as_ref() == Some(&vip), |name| ip.answers_to(name))
                };
                let ip = sky.addresses.iter().find(is_meant).cloned().unwrap_or_else(|| {
                    let number = sky.requests as u8;
                    sky.addresses.push(FloatingIp {
                        id: number.to_string(),
                        address: [198, 51, 100, number].into(),
                        name: Some(format!("made-{number}")),
                        made_for: Some(vip.clone()),
                        assigned: false,
                    });
                    sky.addresses[sky.addresses.len() - 1].clone()
                });
                CloudAnswer::Acquired(vip, source, Ok(ip))
            }
            Call::Sweep { vip, keep } => {
                let released = sky
                    .addresses
                    .extract_if(.., |ip| ip.made_for.as_ref() == Some(&vip) && !keep.contains(&ip.address))
                    .collect();
                CloudAnswer::Swept(vip, Ok(released))
            }
        }
    }
}
