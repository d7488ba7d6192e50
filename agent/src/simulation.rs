//! An agent without a launcher, for a fleet simulator to run thousands of in one process.

use anyhow::Result;
use muster_shared::blob::Hash;
use muster_shared::stamp::Stamp;
use tokio::sync::watch;

use crate::layout::Layout;
use crate::link::Reports;
use crate::wiring::wire;

/// Runs the real link, steward and reconciler on a [`Layout::simulated`] host, whose facts and samples the caller
/// puts into `reports`. Succeeds only if the join is refused for good, and gives the reason.
pub async fn run(layout: Layout, stamp: Stamp, binary: Hash, reports: watch::Sender<Reports>) -> Result<String> {
    let (_taps, enforcing) = wire(layout, stamp, binary, reports)?;
    enforcing.await
}
