//! Hetzner's errors, pages and look-ups.

use reqwest::Method;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::Hetzner;
use crate::providers::cloud::reply::{Effect, Reply};
use crate::providers::cloud::{CloudError, MAX_PAGES, Result};

pub fn code(reply: &Reply) -> &str {
    reply.body["error"]["code"].as_str().unwrap_or_default()
}

pub fn checked(reply: Reply) -> Result<Reply> {
    if reply.is_success() {
        return Ok(reply);
    }
    let error = &reply.body["error"];
    let fields = error["details"]["fields"].as_array().into_iter().flatten();
    let details = fields.flat_map(|field| field["messages"].as_array().into_iter().flatten());
    let words: Vec<_> =
        [&error["code"], &error["message"]].into_iter().chain(details).filter_map(Value::as_str).collect();
    let cause = words.join(": ");
    Err(match code(&reply) {
        "maintenance" | "placement_error" | "must_be_unassigned" => CloudError::passing(reply.says(&cause)),
        "protected" | "uniqueness_error" => CloudError::Permanent(reply.says(&cause)),
        _ => reply.failure(&cause),
    })
}

impl Hetzner {
    pub(super) async fn get(&self, path: &str, query: &[(&str, &str)]) -> Result<Reply> {
        self.http.send(Effect::Reads, Method::GET, path, query, None).await
    }

    pub(super) async fn post(&self, path: &str, body: &Value) -> Result<Reply> {
        self.http.send(Effect::Changes, Method::POST, path, &[], Some(body)).await
    }

    /// A call with no body, on a thing that may be gone.
    pub(super) async fn unless_gone(&self, method: Method, path: &str) -> Result<()> {
        let reply = self.http.send(Effect::Changes, method, path, &[], None).await?;
        if code(&reply) == "not_found" { Ok(()) } else { checked(reply).map(drop) }
    }

    pub(super) async fn list<T: DeserializeOwned>(&self, plural: &str, filter: &[(&str, &str)]) -> Result<Vec<T>> {
        let (mut all, mut page, mut most) = (Vec::new(), 1, 0);
        while page <= MAX_PAGES {
            let number = page.to_string();
            let mut query = [filter, &[("per_page", "50"), ("page", &number)]].concat();
            if plural == "servers" {
                query.push(("sort", "id:asc"));
            }
            let reply = checked(self.get(&format!("/{plural}"), &query).await?)?;
            let found: Vec<T> = reply.read(&format!("/{plural}"))?;
            let paging = &reply.body["meta"]["pagination"];
            let total = paging["total_entries"].as_u64().unwrap_or(most);
            if total < most {
                return Err(reply.doubt("the list shrank while its pages were read"));
            }
            if !paging.is_object() && found.len() >= 25 {
                return Err(reply.doubt("the reply does not say whether more pages follow"));
            }
            all.extend(found);
            match reply.parse::<Option<usize>>(&paging["next_page"])? {
                None => return Ok(all),
                Some(next) if next > page => (page, most) = (next, total),
                Some(_) => return Err(reply.doubt("the pages run in a circle")),
            }
        }
        Err(CloudError::passing(format!("Hetzner lists more than {MAX_PAGES} pages of {plural}")))
    }

    /// The ID of a thing that the fleet file gives by name or ID.
    pub(super) async fn look_up(&self, plural: &str, what: &str, wanted: &str) -> Result<Value> {
        let look = async {
            let named: Vec<Value> = self.list(plural, &[("name", wanted)]).await?;
            if let Some(found) = named.iter().find(|found| found["name"] == wanted) {
                return Ok(found["id"].clone());
            }
            if let Ok(id) = wanted.parse::<u64>() {
                let reply = self.get(&format!("/{plural}/{id}"), &[]).await?;
                if code(&reply) != "not_found" {
                    return checked(reply).map(|_| id.into());
                }
            }
            Err(CloudError::Permanent(format!("Hetzner has no {what} {wanted:?} in this project")))
        };
        self.http.cached(format!("{plural} {wanted}"), look).await
    }
}
