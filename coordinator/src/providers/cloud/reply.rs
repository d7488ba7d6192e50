//! What a cloud has answered, and what that says of whether the call was carried out.

use muster_shared::text;
use reqwest::header::HeaderMap;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{CloudError, Result};

/// What a call does. The verb does not say: IBM Cloud deletes with GET.
#[derive(Clone, Copy, PartialEq)]
pub enum Effect {
    Reads,
    Changes,
}

pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    /// Null if it is not JSON.
    pub body: Value,
    pub effect: Effect,
    /// The cloud and the call, to begin a message with.
    pub call: String,
}

pub fn doubt(effect: Effect, why: String) -> CloudError {
    if effect == Effect::Reads { CloudError::passing(why) } else { CloudError::Unknown(why) }
}

pub fn number(headers: &HeaderMap, name: &str) -> Option<u32> {
    headers.get(name)?.to_str().ok()?.trim().parse().ok()
}

impl Reply {
    pub fn is_success(&self) -> bool {
        (200..300).contains(&self.status)
    }

    pub fn number(&self, header: &str) -> Option<u32> {
        number(&self.headers, header)
    }

    pub fn says(&self, cause: &str) -> String {
        let cause = if cause.is_empty() { "no reason given" } else { cause };
        format!("{}: {} (HTTP {})", self.call, text::clip(&text::one_line(cause), 400), self.status)
    }

    /// For a reply that leaves open what was done.
    pub fn doubt(&self, cause: &str) -> CloudError {
        doubt(self.effect, self.says(cause))
    }

    /// What the status alone means.
    pub fn failure(&self, cause: &str) -> CloudError {
        match self.status {
            401 => CloudError::Permanent(self.says(&format!("the credentials were refused: {cause}"))),
            300..400 => CloudError::Permanent(self.says("the endpoint redirects; give the API's own address")),
            408 | 409 | 412 | 423 => CloudError::passing(self.says(cause)),
            400..500 => CloudError::Permanent(self.says(cause)),
            _ => self.doubt(cause),
        }
    }

    /// The part of the body at a JSON pointer.
    pub fn read<T: DeserializeOwned>(&self, pointer: &str) -> Result<T> {
        self.parse(self.body.pointer(pointer).unwrap_or(&Value::Null))
    }

    pub fn parse<T: DeserializeOwned>(&self, value: &Value) -> Result<T> {
        T::deserialize(value).map_err(|error| self.doubt(&format!("the reply cannot be read: {error}")))
    }
}
