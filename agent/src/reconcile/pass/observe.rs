//! A pass that changes nothing, and tells how the machine differs.

use muster_shared::report::{ResourceState, ResourceStatus};

use super::{Goal, Pass, describe};
use crate::resources::Detail;

impl Pass<'_> {
    pub(super) fn observe(&mut self) {
        for index in 0..self.members.len() {
            let key = self.members[index].key;
            if let Some(missing) = self.missing_content(|member| member.key == key) {
                self.report.statuses.push(ResourceStatus::new(key, missing.state, Some(missing.why)));
                continue;
            }
            let member = &self.members[index];
            let detail = if member.is_sensitive() { Detail::Summary } else { Detail::Diff };
            let compared = match (member.goal, member.kinds().next(), member.entry.original.as_ref()) {
                (Goal::Standing(state, why), ..) => {
                    self.report.statuses.push(ResourceStatus::new(key, *state, Some(why.clone())));
                    continue;
                }
                (Goal::Version(_), Some(kind), original) => kind.compare(self.machine, original, detail),
                (Goal::Gone, Some(kind), Some(original)) if !member.is_kept_on_removal() => {
                    kind.compare_original(self.machine, original, detail)
                }
                _ => continue,
            };
            self.report.statuses.extend(match (compared, member.entry.owed.first()) {
                (Ok(Some(found)), _) => Some(ResourceStatus {
                    diff: found.diff,
                    ..ResourceStatus::new(key, ResourceState::Differs, Some(found.summary))
                }),
                (Ok(None), Some(owed)) => {
                    Some(ResourceStatus::new(key, ResourceState::Differs, Some(format!("{owed} is still due"))))
                }
                (Ok(None), None) => member.wanted().map(|_| ResourceStatus::new(key, ResourceState::Converged, None)),
                // Nothing was tried, so nothing has failed: what is in the way is one more difference.
                (Err(error), _) => Some(ResourceStatus::new(key, ResourceState::Differs, Some(describe(&error)))),
            });
        }
    }
}
