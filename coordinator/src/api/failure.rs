//! Every error leaves the API as a status and `{"error": "..."}`.

use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use muster_shared::text;

use super::views::ErrorView;
use crate::daemon::Unavailable;
use crate::engine::Refusal;

/// How long the body of a refused request is read on.
const LINGER: Duration = Duration::from_secs(2);

pub struct Failure(pub StatusCode, pub String);

impl Failure {
    pub fn bad_request(why: impl ToString) -> Self {
        Self(StatusCode::BAD_REQUEST, why.to_string())
    }

    /// Refuses a request unread. A caller that is still sending would see a broken pipe, and never the cause.
    pub async fn instead_of(self, body: Body) -> Response {
        let mut chunks = body.into_data_stream();
        let _ = tokio::time::timeout(LINGER, async { while let Some(Ok(_)) = chunks.next().await {} }).await;
        ([(header::CONNECTION, "close")], self).into_response()
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let mut response = (self.0, Json(ErrorView { error: self.1 })).into_response();
        if self.0 == StatusCode::UNAUTHORIZED {
            response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::NotFound(why) => Self(StatusCode::NOT_FOUND, why),
            Refusal::Conflict(why) => Self(StatusCode::CONFLICT, why),
        }
    }
}

impl From<Unavailable> for Failure {
    fn from(why: Unavailable) -> Self {
        let status = match why {
            Unavailable::Stopping => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::INSUFFICIENT_STORAGE,
        };
        Self(status, why.to_string())
    }
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self(StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}"))
    }
}

/// axum refuses a wrong method, path, query or body by itself, in plain text or with none.
pub async fn as_json(response: Response) -> Response {
    let status = response.status();
    let is_json = response.headers().get(header::CONTENT_TYPE).is_some_and(|media| media == "application/json");
    if is_json || status.as_u16() < 400 {
        return response;
    }
    let (head, body) = response.into_parts();
    let said = axum::body::to_bytes(body, 1 << 20).await.unwrap_or_default();
    let why = match said.is_empty() {
        true => status.canonical_reason().unwrap_or_default().to_lowercase(),
        false => text::clip(&String::from_utf8_lossy(&said), 1000),
    };
    let mut response = Failure(status, why).into_response();
    if let Some(methods) = head.headers.get(header::ALLOW) {
        response.headers_mut().insert(header::ALLOW, methods.clone());
    }
    response
}
