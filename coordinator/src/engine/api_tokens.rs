//! Adds and revokes API tokens.

use muster_shared::names::Name;
use muster_shared::text;

use super::{Engine, Refusal};
use crate::world::{ApiToken, Author, EventKind, Now};

impl Engine {
    pub fn add_api_token(&mut self, name: Name, token: ApiToken, now: Now) -> Result<(), Refusal> {
        if self.world.api_tokens.contains_key(&name) {
            return Err(Refusal::Conflict(format!(
                "there is an API token {name} already; choose another name, or `muster api-token revoke {name}`"
            )));
        }
        let message = format!("API token {name} created, with the role {}", token.role);
        self.world.record(now, EventKind::Token, Some(&token.author), None, &message);
        self.world.api_tokens.insert(name, token);
        Ok(())
    }

    pub fn revoke_api_token(&mut self, name: &Name, author: &Author, now: Now) -> Result<(), Refusal> {
        let unknown = || Refusal::NotFound(format!("there is no API token {name}; `muster api-token list` lists them"));
        self.world.api_tokens.remove(name).ok_or_else(unknown)?;
        self.world.record(now, EventKind::Token, Some(author), None, &format!("API token {name} revoked"));
        Ok(())
    }

    /// Old records cannot tell which of them has been revoked since.
    pub(super) fn revoke_old_api_tokens(&mut self, now: Now) {
        let all = Vec::from_iter(self.world.api_tokens.iter().map(|(name, token)| format!("{name} ({})", token.role)));
        if !self.world.api_tokens.remove_where(|_, _| true).is_empty() {
            let message = format!("the API tokens of the old records are revoked: {}", text::some_of(&all));
            self.world.record(now, EventKind::Token, None, None, &message);
        }
    }
}
