//! Runs the engine's SSH jobs.

use std::sync::Arc;

use muster_shared::token::JoinToken;
use tokio::sync::Semaphore;

use super::{Handle, Site};
use crate::engine::{Errand, Job, JobResult};
use crate::providers::ssh::{Login, Ssh, SshError};

const MOST_AT_ONCE: usize = 32;
/// An sshd with its default MaxStartups drops logins beyond ten at a time.
const MOST_THROUGH_JUMP_HOSTS: usize = 8;

pub struct Visitor {
    ssh: Ssh,
    site: Arc<Site>,
    direct: Semaphore,
    jumping: Semaphore,
}

impl Visitor {
    pub fn new(ssh: Ssh, site: Arc<Site>) -> Self {
        let (direct, jumping) = (Semaphore::new(MOST_AT_ONCE), Semaphore::new(MOST_THROUGH_JUMP_HOSTS));
        Self { ssh, site, direct, jumping }
    }

    pub async fn run(self: Arc<Self>, job: Job, engine: Handle) {
        let _turn = if job.access.jump.is_some() { self.jumping.acquire().await } else { self.direct.acquire().await };
        let began = std::time::Instant::now();
        let result = match &job.errand {
            Errand::Inspect => JobResult::Inspected(async { self.ssh.inspect(&self.login(&job)?).await }.await),
            Errand::Install { marker, agent, secret } => {
                let addresses =
                    job.access.join_address.clone().map_or_else(|| self.site.all_addresses(), |address| vec![address]);
                let (token, agent) = (
                    JoinToken { addresses, ca: self.site.authority.fingerprint(), secret: *secret },
                    self.site.blobs.path(agent.hash),
                );
                JobResult::Installed(
                    marker.node.clone(),
                    async { self.ssh.install(&self.login(&job)?, marker, &agent, &token).await }.await,
                )
            }
            Errand::Release { marker, agent, keep_files } => {
                let agent = agent.map(|agent| self.site.blobs.path(agent.hash));
                JobResult::Released(
                    async { self.ssh.release(&self.login(&job)?, marker, agent.as_deref(), *keep_files).await }.await,
                )
            }
        };
        // If the coordinator is stopping, the stored intent makes the next start repeat the job.
        let took = began.elapsed();
        let tell = engine.tell(move |engine, now| {
            crate::metrics::count_visit(&engine.world, &job.access, &result, took);
            engine.visited(&job.access, result, now);
        });
        let _ = tell.await;
    }

    fn login(&self, job: &Job) -> Result<Login, SshError> {
        let access = &job.access;
        let key = job.bootstrap_key.as_ref().map(|sealed| self.site.vault.unseal(sealed)).transpose();
        let key = key.map_err(|error| SshError::Failed(error.to_string()))?;
        Ok(Login {
            host: access.host.clone(),
            port: access.port,
            user: access.user.clone(),
            jump: access.jump.as_deref().map(str::parse).transpose().map_err(SshError::Failed)?,
            host_keys: job.host_keys.clone(),
            bootstrap_key: key.map(|key| String::from_utf8_lossy(&key).into_owned()),
            authorized_keys_path: access.authorized_keys_path.clone(),
        })
    }
}
