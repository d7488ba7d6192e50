//! One request to a cloud: paced, bounded, and never repeated.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use base64::Engine;
use muster_shared::text;
use reqwest::header::{AUTHORIZATION, HeaderValue};
use reqwest::{Method, Url};
use serde_json::Value;

use super::pace::Pace;
use super::reply::{Effect, Reply, doubt, number};
use super::{CloudError, Result};
use crate::fleet::cloud::{Account, Cloud};
use crate::outbound;

const MAX_REPLY: usize = 32 << 20;
const CACHE_FOR: Duration = Duration::from_secs(300);

pub struct Http {
    client: reqwest::Client,
    cloud: Cloud,
    endpoint: String,
    authorization: HeaderValue,
    /// Each spelling of the credentials, to keep out of messages.
    secrets: Vec<String>,
    pace: Mutex<Pace>,
    found: tokio::sync::Mutex<BTreeMap<String, (Instant, Value)>>,
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Http {
    pub fn new(account: &Account, credentials: &str) -> Result<Self> {
        let bad = |why: &str| CloudError::Permanent(format!("provider {}: {why}", account.name));
        let credentials = credentials.trim_start_matches('\u{feff}').trim();
        if credentials.is_empty() || !credentials.bytes().all(|b| b.is_ascii_graphic()) {
            return Err(bad("its credentials must be one word of plain characters"));
        }
        let mut secrets = vec![credentials.to_owned()];
        let authorization = if account.cloud == Cloud::Ibm {
            let key = credentials.rsplit_once(':').filter(|(user, key)| !user.is_empty() && !key.is_empty());
            let (_, key) = key.ok_or_else(|| bad("its credentials must be USER:KEY"))?;
            secrets.extend([base64::prelude::BASE64_STANDARD.encode(credentials), key.to_owned()]);
            format!("Basic {}", secrets[1])
        } else {
            format!("Bearer {credentials}")
        };
        let mut authorization = HeaderValue::try_from(authorization).map_err(|_| bad("its credentials are damaged"))?;
        authorization.set_sensitive(true);

        let url = Url::parse(&account.endpoint).map_err(|error| bad(&format!("its endpoint is no URL: {error}")))?;
        Ok(Self {
            client: outbound::client(&url).map_err(|why| bad(&why))?,
            cloud: account.cloud,
            endpoint: account.endpoint.clone(),
            authorization,
            secrets,
            pace: Mutex::new(Pace::new(account.cloud, Instant::now())),
            found: tokio::sync::Mutex::default(),
        })
    }

    /// Gives any whole reply but a 429, whatever its status.
    pub async fn send(
        &self,
        effect: Effect,
        method: Method,
        path: &str,
        query: &[(&str, &str)],
        body: Option<&Value>,
    ) -> Result<Reply> {
        let call = format!("{}: {method} {path}", self.cloud);
        let turn = lock(&self.pace).turn(Instant::now());
        let wait = turn.map_err(|wait| CloudError::Passing {
            why: format!("{}: waiting for the API's rate limit", self.cloud),
            retry_after: Some(wait),
        })?;
        tokio::time::sleep(wait).await;

        // A create at cloudscale can take over a minute.
        let timeout = Duration::from_secs(if effect == Effect::Reads { 30 } else { 180 });
        let mut request = self.client.request(method, format!("{}{path}", self.endpoint)).query(query).timeout(timeout);
        if let Some(body) = body {
            request = request.json(body);
        }
        let broken = |error: reqwest::Error| {
            let effect = if error.is_connect() || error.is_builder() { Effect::Reads } else { effect };
            doubt(effect, format!("{call}: {}", outbound::explain(error)))
        };
        let mut response = request.header(AUTHORIZATION, self.authorization.clone()).send().await.map_err(broken)?;
        let (status, headers) = (response.status().as_u16(), response.headers().clone());
        if let (Some(limit), Some(left)) =
            (number(&headers, "ratelimit-limit"), number(&headers, "ratelimit-remaining"))
        {
            lock(&self.pace).observe(limit, left);
        }
        if status == 429 {
            return Err(self.limited(number(&headers, "retry-after")));
        }
        let mut bytes = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(broken)? {
            if bytes.len() + chunk.len() > MAX_REPLY {
                return Err(doubt(effect, format!("{call}: the reply is over {}", text::bytes(MAX_REPLY as u64))));
            }
            bytes.extend_from_slice(&chunk);
        }
        let mut body: Value = serde_json::from_slice(&bytes).unwrap_or_default();
        if status < 300 && body.is_null() && !bytes.is_empty() {
            return Err(doubt(effect, format!("{call}: the reply is not the API's, since it is not JSON")));
        }
        if status >= 300 {
            self.redact(&mut body);
        }
        Ok(Reply { status, headers, body, effect, call })
    }

    /// An error may quote the request.
    pub fn redact(&self, value: &mut Value) {
        match value {
            Value::String(text) => self.secrets.iter().for_each(|secret| *text = text.replace(secret, "(secret)")),
            Value::Array(values) => values.iter_mut().for_each(|value| self.redact(value)),
            Value::Object(fields) => fields.values_mut().for_each(|value| self.redact(value)),
            _ => {}
        }
    }

    /// The cloud has said that there were too many requests.
    pub fn limited(&self, seconds: Option<u32>) -> CloudError {
        let wait = Duration::from_secs(seconds.unwrap_or(1).clamp(1, 600).into());
        lock(&self.pace).hold(Instant::now() + wait);
        CloudError::Passing { why: format!("{}: the API's rate limit is reached", self.cloud), retry_after: Some(wait) }
    }

    /// Looks a thing up once for many creates. A failure is not kept, so that the operator can mend it.
    pub async fn cached(&self, what: String, look: impl Future<Output = Result<Value>>) -> Result<Value> {
        let mut found = self.found.lock().await;
        found.retain(|_, (at, _)| at.elapsed() < CACHE_FOR);
        if let Some((_, value)) = found.get(&what) {
            return Ok(value.clone());
        }
        let value = look.await?;
        found.insert(what, (Instant::now(), value.clone()));
        Ok(value)
    }

    pub async fn forget(&self) {
        self.found.lock().await.clear();
    }
}
