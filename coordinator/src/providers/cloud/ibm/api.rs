//! SoftLayer's calls, errors and pages.

use reqwest::Method;
use serde_json::{Value, json};

use super::Ibm;
use crate::providers::cloud::reply::{Effect, Reply};
use crate::providers::cloud::{CloudError, MAX_PAGES, Result};

const PAGE: usize = 100;

fn code(reply: &Reply) -> &str {
    reply.body["code"].as_str().unwrap_or_default().trim_start_matches("SoftLayer_Exception").trim_start_matches('_')
}

pub fn is_gone(reply: &Reply) -> bool {
    code(reply) == "ObjectNotFound"
}

/// The reason of an error that may be about the input. It comes with status 500, like a fault of the cloud's own.
pub fn complaint(reply: &Reply) -> Option<&str> {
    let cause = reply.body["error"].as_str().filter(|_| !code(reply).is_empty());
    cause.filter(|cause| !["internal error", "try again"].iter().any(|sign| cause.to_lowercase().contains(sign)))
}

pub fn checked(reply: Reply) -> Result<Reply> {
    let cause = reply.body["error"].as_str();
    if reply.is_success() && cause.is_none() && !reply.body.is_null() {
        return Ok(reply);
    }
    let cause = cause.unwrap_or_default();
    let refusals = ["InvalidValue", "MissingCreationProperty", "NotFound", "PermissionDenied", "Order_"];
    if complaint(&reply).is_some() && refusals.iter().any(|refusal| code(&reply).starts_with(refusal)) {
        return Err(CloudError::Permanent(reply.says(cause)));
    }
    Err(reply.failure(cause))
}

/// A list of one may come as a bare object.
pub fn items(value: &Value) -> &[Value] {
    match value {
        Value::Array(values) => values,
        Value::Null => &[],
        one => std::slice::from_ref(one),
    }
}

/// An unset field may come as an empty string.
pub fn text(value: &Value) -> Option<&str> {
    value.as_str().filter(|text| !text.is_empty())
}

impl Ibm {
    /// `call` is `Service/method` or `Service/ID/method`.
    pub(super) async fn call(&self, call: &str, query: &[(&str, &str)], parameters: &[Value]) -> Result<Reply> {
        let name = call.rsplit('/').next().unwrap_or(call);
        let effect =
            if name.starts_with("get") || name.starts_with("generate") { Effect::Reads } else { Effect::Changes };
        let body = (!parameters.is_empty()).then(|| json!({ "parameters": parameters }));
        let method = if body.is_some() { Method::POST } else { Method::GET };
        let mut reply =
            self.http.send(effect, method, &format!("/SoftLayer_{call}.json"), query, body.as_ref()).await?;
        if reply.is_success() && reply.body["error"].is_string() {
            self.http.redact(&mut reply.body);
        }
        if code(&reply) == "WebService_RateLimitExceeded" { Err(self.http.limited(None)) } else { Ok(reply) }
    }

    /// A call that answers true, on a thing that may be gone.
    pub(super) async fn unless_gone(&self, call: &str, parameters: &[Value]) -> Result<()> {
        match self.call(call, &[], parameters).await? {
            reply if is_gone(&reply) || reply.body == true => Ok(()),
            reply => Err(checked(reply)?.doubt("the cloud declined")),
        }
    }

    /// Every page of one of the account's lists. Filters fail silently, so there is none but the order.
    pub(super) async fn list(&self, property: &str, mask: &str) -> Result<Vec<Value>> {
        let order = json!({ "operation": "orderBy", "options": [{ "name": "sort", "value": ["ASC"] }] });
        let filter = json!({ property: { "id": order } }).to_string();
        let call = format!("Account/get{}{}", property[..1].to_uppercase(), &property[1..]);
        let (mut all, mut most) = (Vec::new(), 0);
        for _ in 0..MAX_PAGES {
            let limit = format!("{},{PAGE}", all.len());
            let query = [("objectMask", mask), ("objectFilter", &filter), ("resultLimit", &limit)];
            let reply = checked(self.call(&call, &query, &[]).await?)?;
            let page = items(&reply.body);
            if !page.iter().all(|one| one["id"].is_i64()) {
                return Err(reply.doubt("the reply is not a list"));
            }
            all.extend_from_slice(page);
            match reply.number("softlayer-total-items").map(|total| total as usize) {
                Some(total) if total < most || (page.is_empty() && all.len() < total) => {
                    return Err(reply.doubt("the list shrank while its pages were read"));
                }
                Some(total) if all.len() < total => most = total,
                None if !page.is_empty() => {}
                _ => return Ok(all),
            }
        }
        Err(CloudError::passing(format!("IBM Cloud lists more than {MAX_PAGES} pages of {property}")))
    }

    /// The ID of a thing that the fleet file gives by name or ID.
    pub(super) async fn look_up(&self, property: &str, field: &str, what: &str, wanted: &str) -> Result<Value> {
        let look = async {
            let mut found = self.list(property, &format!("mask[id,{field}]")).await?;
            found.retain(|one| one[field] == wanted || one["id"].as_i64() == wanted.parse().ok());
            match &found[..] {
                [one] => Ok(one["id"].clone()),
                [] => Err(CloudError::Permanent(format!("IBM Cloud has no {what} with the {field} {wanted:?}"))),
                _ => Err(CloudError::Permanent(format!("IBM Cloud has more than one {what} {wanted:?}; give its ID"))),
            }
        };
        self.http.cached(format!("{property} {wanted}"), look).await
    }
}
