//! Plans for those who may not know the fleet's secrets.
//!
//! A plan shows whether a template fails, in which line, and whether its output changes. Whoever writes the template
//! can make each of those depend on a secret, so here it is given a stand-in, before the change as after it.

use std::collections::BTreeMap;
use std::sync::Arc;

use muster_shared::names::NodeId;

use super::{Engine, Proposal, Refusal};
use crate::plan::preview::{Plan, Read};
use crate::plan::render::{Member, Rendered};
use crate::world::{Author, Now};

impl Engine {
    /// It has the fingerprint of the plan that [`Self::draft`] makes.
    pub fn blind_plan(&self, proposal: Proposal, author: &Author, read: Read<'_>, now: Now) -> Result<Plan, Refusal> {
        Ok(self.work_out(proposal, author, read, Some(&self.blind_outputs()), now)?.plan)
    }

    fn blind_outputs(&self) -> BTreeMap<NodeId, Arc<Rendered>> {
        let (mut outputs, mut renderer) = (self.outputs.clone(), self.renderer.blinded());
        for (id, output) in outputs.iter_mut().filter(|(_, output)| !output.secrets.is_empty()) {
            let Some(node) = self.world.nodes.get(id) else { continue };
            let Some(revision) = self.world.revisions.get(&node.revision) else { continue };
            let (blind, output) = (renderer.render(revision, &Member::of(node)), Arc::make_mut(output));
            let templated = Vec::from_iter(revision.keys_that_may_read_secrets());
            output.resources.0.retain(|resource| !templated.contains(&resource.key));
            output.resources.0.extend(blind.resources.0.into_iter().filter(|it| templated.contains(&it.key)));
            output.contents.extend(blind.contents);
        }
        outputs
    }
}
