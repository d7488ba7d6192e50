//! Takes one notice to one webhook. The engine decides what is sent, and when it is tried again.

mod body;
pub mod target;

use std::sync::Arc;
use std::time::Duration;

use muster_shared::text;
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, RETRY_AFTER};
use reqwest::{RequestBuilder, Response, Url};

use crate::daemon::Daemon;
use crate::engine::{Undelivered, WebhookJob};
use crate::outbound;
use crate::store::vault::{Sealed, Vault};

const TIMEOUT: Duration = Duration::from_secs(15);

pub async fn run(daemon: Arc<Daemon>, job: WebhookJob) {
    let result = deliver(&daemon.vault, &job).await;
    // If the coordinator is stopping, the notice is still stored, and the next one sends it again.
    let _ = daemon.engine.tell(move |engine, now| engine.webhook_answered(&job.notice, result, now)).await;
}

pub async fn deliver(vault: &Vault, job: &WebhookJob) -> Result<(), Undelivered> {
    let failed = |why| Undelivered { why, ..Undelivered::default() };
    let (url, request) = request(vault, job).map_err(failed)?;
    match request.send().await {
        Ok(response) => judge(&response),
        Err(error) if error.is_timeout() => Err(failed("the receiver did not answer in time".to_owned())),
        Err(error) => {
            // An error of TLS names the host, which at some receivers is the secret.
            let why = outbound::explain(error).replace(url.host_str().unwrap_or("://"), "(host)");
            Err(failed(text::clip(&text::one_line(&why), 300)))
        }
    }
}

fn request(vault: &Vault, WebhookJob { fleet, notice, target }: &WebhookJob) -> Result<(Url, RequestBuilder), String> {
    let open = |sealed: &Sealed| {
        let bytes = vault.unseal(sealed).map_err(|error| error.to_string())?;
        String::from_utf8(bytes).map_err(|_| "one of its secrets is not text".to_owned())
    };
    let sealed = target.as_ref().map_err(String::clone)?;
    let url = target::url(&open(&sealed.url)?)?;
    let body = serde_json::to_string(&body::Body::of(fleet, notice)).map_err(|error| error.to_string())?;
    let timestamp = jiff::Timestamp::now().as_second();
    let mut request = outbound::client(&url)?
        .post(url.clone())
        .timeout(TIMEOUT)
        .header(CONTENT_TYPE, "application/json")
        .header("webhook-id", &notice.id)
        .header("webhook-timestamp", timestamp);
    if let Some(token) = &sealed.token {
        request = request.headers([(AUTHORIZATION, target::bearer(&open(token)?)?)].into_iter().collect());
    }
    if let Some(key) = &sealed.signing_key {
        let signature = target::signature(&target::signing_key(&open(key)?)?, &notice.id, timestamp, &body);
        request = request.header("webhook-signature", signature);
    }
    Ok((url, request.body(body)))
}

/// The answer's body is never read, since it may quote the URL.
fn judge(response: &Response) -> Result<(), Undelivered> {
    let status = response.status();
    if status.is_success() {
        return Ok(());
    }
    let hint = if status.is_redirection() { ", and redirects are not followed" } else { "" };
    let seconds = response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.trim().parse().ok());
    Err(Undelivered {
        why: format!("the receiver answered {status}{hint}"),
        retry_after: seconds.map(Duration::from_secs),
        is_refused: matches!(status.as_u16(), 400 | 413 | 422),
    })
}
