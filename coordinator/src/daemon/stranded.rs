//! Nodes whose coordinator was lost.

use muster_shared::names::NodeId;

use super::{Handle, Unavailable};
use crate::world::STRANDED_GRACE;

impl Handle {
    pub async fn wait_for_stranded(&self, node: NodeId, session: u64, why: String) -> Result<(), Unavailable> {
        let stranded = node.clone();
        let lost_at = self.observe(move |engine, now| {
            engine.lose_sight_of(&stranded, session, now);
            now.up
        });
        let lost_at = lost_at.await?;
        tokio::time::sleep(STRANDED_GRACE).await;
        self.tell(move |engine, now| engine.stop_waiting_for(&node, lost_at, &why, now)).await
    }
}
