//! What names a server in records and messages.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Cloud;

/// Names a server for good: `hcloud://123`, `cloudscale://UUID` or `ibmcloud://123`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct ProviderId {
    cloud: Cloud,
    id: String,
}

impl ProviderId {
    pub(super) fn new(cloud: Cloud, id: impl fmt::Display) -> Option<Self> {
        format!("{}://{id}", scheme(cloud)).try_into().ok()
    }

    pub fn cloud(&self) -> Cloud {
        self.cloud
    }

    pub fn id(&self) -> &str {
        &self.id
    }
}

fn scheme(cloud: Cloud) -> &'static str {
    match cloud {
        Cloud::Hetzner => "hcloud",
        Cloud::Cloudscale => "cloudscale",
        Cloud::Ibm => "ibmcloud",
    }
}

impl fmt::Display for ProviderId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", scheme(self.cloud), self.id)
    }
}

impl From<ProviderId> for String {
    fn from(id: ProviderId) -> Self {
        id.to_string()
    }
}

impl TryFrom<String> for ProviderId {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let is_number = |id: &str| id.parse::<i64>().is_ok_and(|number| number > 0 && number.to_string() == id);
        let is_uuid = |id: &str| {
            id.split('-').map(str::len).eq([8, 4, 4, 4, 12])
                && id.bytes().all(|b| matches!(b, b'-' | b'0'..=b'9' | b'a'..=b'f'))
        };
        let parsed = text.split_once("://").and_then(|(given, id)| {
            let cloud = [Cloud::Hetzner, Cloud::Cloudscale, Cloud::Ibm].into_iter().find(|c| scheme(*c) == given)?;
            let is_valid = if cloud == Cloud::Cloudscale { is_uuid(id) } else { is_number(id) };
            is_valid.then(|| Self { cloud, id: id.to_owned() })
        });
        parsed.ok_or_else(|| format!("{text:?} is not hcloud://NUMBER, cloudscale://UUID or ibmcloud://NUMBER"))
    }
}
