//! Agents that trust another CA: the sign of a coordinator on the wrong state directory.

use std::net::IpAddr;
use std::time::Duration;

use tokio::sync::watch;

use super::Handle;

/// Anybody can break off a handshake, so the engine hears of one a second at most.
pub async fn pass_on(mut latest: watch::Receiver<Option<IpAddr>>, engine: Handle) {
    while latest.changed().await.is_ok() {
        let Some(caller) = *latest.borrow_and_update() else { continue };
        let _ = engine.note(move |engine, _| engine.distrusted_by(caller)).await;
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}
