//! Routes that have nodes run a command or read their journal.

use std::sync::Arc;

use axum::Router;

use crate::daemon::Daemon;

pub fn routes() -> Router<Arc<Daemon>> {
    Router::new()
}
