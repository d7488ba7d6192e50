//! What the clouds' APIs have in common: JSON, credentials and failures.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use muster_shared::desired::{FloatingSpec, Route};
use muster_shared::text::{clip, one_line};
use serde_json::Value;

use super::http::{self, Request};

/// How long to keep quiet after a rate limit that names no time. Hetzner gives a request back each second.
const RATE_LIMIT_REST: Duration = Duration::from_secs(2);

/// Its text never holds the token.
#[derive(Debug, Default)]
pub struct Fault {
    /// 0 if no answer came.
    pub status: u16,
    /// The cloud's own name for it.
    pub code: String,
    pub message: String,
    /// The cloud wants no call for this long.
    pub rest: Option<Duration>,
}

impl Fault {
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), ..Self::default() }
    }

    pub fn is_denial(&self) -> bool {
        self.status == 401 || (self.status == 403 && matches!(&*self.code, "" | "forbidden" | "token_readonly"))
    }
}

pub struct Api<'a>(pub &'a FloatingSpec);

impl Api<'_> {
    pub async fn get(&self, path: &str) -> Result<Value, Fault> {
        self.call("GET", path, None).await
    }

    pub async fn call(&self, method: &str, path: &str, body: Option<Value>) -> Result<Value, Fault> {
        let secret = self.0.credentials.0.trim();
        let (scheme, spelled) = match self.0.route {
            Route::Ibm { .. } => ("Basic", BASE64_STANDARD.encode(secret)),
            _ => ("Bearer", secret.to_owned()),
        };
        if spelled.is_empty() || !spelled.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(Fault { status: 401, ..Fault::new("it is empty, or has a space or a control character") });
        }
        let (url, authorization) =
            (format!("{}{path}", self.0.endpoint.trim_end_matches('/')), format!("{scheme} {spelled}"));
        // An error may quote the request.
        let tell = |text: &str| {
            let key = secret.rsplit(':').next().filter(|key| !key.is_empty()).unwrap_or(secret);
            let text = clip(&one_line(&text.replace(&spelled, "(secret)").replace(key, "(secret)")), 300);
            format!("{method} {}: {text}", path.split('?').next().unwrap_or(path))
        };
        let request =
            Request { method, url: &url, authorization: &authorization, json: body.map(|body| body.to_string()) };
        let reply = http::send(request).await.map_err(|error| Fault::new(tell(&format!("{error:#}"))))?;

        let (status, json) = (reply.status, serde_json::from_slice::<Value>(&reply.body));
        let json = match json {
            _ if status == 204 => return Ok(Value::Null),
            Ok(json) if (200..300).contains(&status) && json["error"].is_null() => return Ok(json),
            json => json.unwrap_or_default(),
        };
        let code = json["error"]["code"].as_str().or(json["code"].as_str()).unwrap_or_default();
        let said = [&json["error"]["message"], &json["error"], &json["detail"]].into_iter().find_map(Value::as_str);
        let said = said.map_or_else(|| String::from_utf8_lossy(&reply.body), Into::into);
        let is_limited = status == 429 || code.ends_with("RateLimitExceeded");
        let rest = reply.retry_after.or(is_limited.then_some(RATE_LIMIT_REST));
        Err(Fault { status, code: code.to_owned(), message: tell(&format!("{status} {code} {said}")), rest })
    }

    /// A failure is told only if it is the credentials', since the call is meant to fail.
    pub async fn try_writing(&self, method: &str, path: &str) -> Result<(), Fault> {
        match self.call(method, path, Some(serde_json::json!({}))).await {
            Err(fault) if fault.is_denial() && fault.code != "forbidden" => Err(fault),
            _ => Ok(()),
        }
    }
}
