//! Keeps a group at its last good versions: against drift, and after a change that has failed.

use muster_shared::desired::Resource;

use super::{Attempt, MAX_RESUMED, Pass, describe};
use crate::reconcile::action::Action;

impl Pass<'_> {
    /// Enforces the last good versions, and runs what is owed. Returns how the recovery from a revert failed, if it did.
    pub(super) fn hold(&mut self, attempt: Attempt) -> Option<String> {
        // What never was good goes first: a good version may need its path.
        let mut order: Vec<_> = self.members.iter_mut().collect();
        order.sort_by_key(|member| member.entry.good.is_some());
        for member in order {
            member.problem = member.hold().err().as_ref().map(describe);
            let content = member.entry.good.as_ref().and_then(Resource::content);
            self.report.awaits_content |=
                !member.is_sure && content.is_some_and(|content| !self.machine.blobs.has(content));
        }
        let is_half_undone = self.members.iter().any(|member| member.problem.is_some() && member.entry.tried.is_some());
        let is_due = attempt != Attempt::Wait || self.members.iter().any(|member| member.touched);
        let is_recovery = self.members.iter().any(|member| member.entry.rejected.is_some() && !member.repaired);
        let gives_up = self.members.iter().any(|member| member.entry.resumed > MAX_RESUMED);

        let mut failure = None;
        if is_due && !is_half_undone {
            let owed = self.members.iter().filter(|member| !gives_up && member.problem.is_none());
            for action in Action::in_order(owed.flat_map(|member| &member.entry.owed)) {
                failure = failure.or(self.run_action(&action, |member| member.entry.good.is_none()).err());
            }
            for index in 0..self.members.len() {
                if let Err(error) = self.activate(index) {
                    self.members[index].problem = Some(describe(&error));
                }
            }
        }
        let failure = failure.as_ref().map(describe);
        // A recovery is tried once. After a repair, a failed trigger stays owed and is tried again.
        let is_done = is_due && !is_half_undone && (failure.is_none() || is_recovery);
        for member in &mut self.members {
            let saved = member.settle(is_done).err().as_ref().map(describe);
            let unfinished =
                member.entry.owed.first().map(|owed| failure.clone().unwrap_or(format!("{owed} is still due")));
            member.problem = member.problem.take().or(unfinished).or(saved);
        }
        failure.filter(|_| is_recovery)
    }
}
