//! `[[packages]]`, `[[services]]`, `[[sysctls]]` and `[[firewall]]`.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Host {}
