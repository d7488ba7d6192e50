//! The test of a webhook.

use axum::Json;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use muster_shared::names::Name;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Answer, Caller, Failure, Role, Route, Shared};
use crate::webhook;

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct DeliveryView {
    pub webhook: Name,
    /// That of the notice which the receiver has taken.
    pub id: String,
}

pub(super) fn routes() -> Vec<Route> {
    vec![Route::post("/v1/webhooks/{name}/test", Role::Admin, "test_webhook", "Sends a webhook a test notice", test)]
}

async fn test(State(daemon): Shared, Caller { author, .. }: Caller, Path(name): Path<Name>) -> Answer<DeliveryView> {
    let job = daemon.engine.change(move |engine, now| engine.test_webhook(&name, &author, now)).await??;
    let failure = webhook::deliver(&daemon.vault, &job).await.err();
    let delivery = DeliveryView { webhook: job.notice.webhook.clone(), id: job.notice.id.clone() };
    let noted = daemon.engine.observe(move |engine, now| {
        engine.note_webhook_outcome(&job.notice.webhook, failure.as_ref(), now);
        failure.map(|failure| engine.world.seen.mask.hide(&failure.why))
    });
    match noted.await? {
        Some(why) => Err(Failure(StatusCode::BAD_GATEWAY, format!("webhook {} fails: {why}", delivery.webhook))),
        None => Ok(Json(delivery)),
    }
}
