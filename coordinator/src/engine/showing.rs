//! One file as a node would get it from a fleet file, with no secret in it.

use muster_shared::desired::{KEEPALIVED_CONFIG, Resource};
use muster_shared::diff;
use muster_shared::names::NodePath;
use serde::{Deserialize, Serialize};

use super::{Engine, Refusal};
use crate::fleet::Fleet;
use crate::plan::preview::Read;
use crate::plan::render::{Member, Renderer};
use crate::plan::reshape::reshape;
use crate::world::{MASKED, Now, Revision, Unsealed, WantedAgent};

const LARGEST_SHOWN: u64 = 16 << 20;

#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
#[schemars(rename = "RenderedFile")]
pub struct Shown {
    pub content: String,
    pub warnings: Vec<String>,
}

impl Engine {
    pub fn show_file(
        &self,
        fleet: Fleet,
        node: &str,
        path: &NodePath,
        read: Read<'_>,
        now: Now,
    ) -> Result<Shown, Refusal> {
        let (node, mask) = (self.node_named(node)?, self.world.seen.mask.of_whole_secrets());
        let pins = self.newest_pins(&fleet);
        let agent = WantedAgent { commit: self.commit.clone(), binaries: Default::default(), asked_in: 0 };
        let revision = self.next_revision(fleet.into(), agent, pins, &String::new(), String::new(), now);
        // Filters could disguise a secret from the mask, so the templates never get one.
        let stand_ins = Unsealed::default();
        stand_ins.fill(revision.secret_values().map(|(secret, _)| (secret, MASKED.as_bytes().into())).collect());
        let revision = Revision { secrets: stand_ins, ..revision };

        let mut nodes = reshape(&self.world, &revision.fleet).map_err(Refusal::Conflict)?;
        nodes.retain(|_, node| !node.leaving);
        let mut renderer = Renderer::default();
        for node in nodes.values_mut() {
            *node = self.arrived(node, &revision);
            renderer.observe(&node.id, Some(node));
            renderer.publish(&node.id, self.world.seen.exports.get(&node.id));
        }
        renderer.observe_floating(&self.world.seen.floating);
        self.world.rosters.iter().for_each(|(name, roster)| renderer.observe_roster(name, Some((roster, &revision))));
        let absent = || Refusal::NotFound(format!("this fleet file gives {} no file {path}", node.name));
        let state = renderer.render(&revision, &Member::of(nodes.get(&node.id).ok_or_else(absent)?));

        let is_keepalived = |key: &str| path.as_str() == KEEPALIVED_CONFIG && key == Resource::KEEPALIVED_KEY;
        let resource = state
            .resources
            .iter()
            .find(|resource| resource.key() == Resource::file_key(path) || is_keepalived(&resource.key()));
        let (blob, generated) = match resource.ok_or_else(absent)? {
            Resource::Held { reason, .. } => return Err(Refusal::Conflict(mask.hide(reason))),
            Resource::Keepalived(spec) => (spec.content, spec.generated.as_deref().map(diff::hide_vrrp_passwords)),
            other => (other.content(), None),
        };
        let mut content = String::new();
        if let Some(blob) = blob {
            let stored = || (blob.size <= LARGEST_SHOWN).then(|| read(blob)).flatten();
            let bytes = state.contents.get(&blob.hash).map(|bytes| bytes.to_vec()).or_else(stored);
            let text = bytes.and_then(|bytes| String::from_utf8(bytes).ok());
            content = text.ok_or_else(|| Refusal::Conflict(format!("{path} is too large to show, or is not text")))?;
        }
        content.extend(generated);
        let warnings =
            state.left_out.iter().flat_map(|all| all.iter()).take(20).map(|record| mask.hide(&record.to_string()));
        Ok(Shown { content: mask.hide(&content), warnings: warnings.collect() })
    }
}
