//! What is amiss with the identities and clocks of nodes.

use muster_shared::clock;

use crate::world::{Node, Twin, World};

/// What needs an operator, although the node works.
pub fn warnings(node: &Node, clock_offset: Option<i64>) -> Vec<String> {
    let twin = node.twin.as_ref().map(|Twin { incumbent, refused }| {
        format!(
            "cloned: the machines at {incumbent} and {refused} have one identity, and the second is refused; \
             run `muster-agent install --new-identity --join TOKEN` there"
        )
    });
    let clock =
        clock_offset.and_then(clock::discrepancy).map(|how| format!("wrong clock: it is {how} the coordinator's"));
    twin.into_iter().chain(clock).collect()
}

/// If most nodes agree with each other and not with the coordinator, the fault is the coordinator's.
pub fn clock_problem(world: &World) -> Option<String> {
    let mut offsets: Vec<i64> = world.seen.presence.values().map(|presence| presence.clock_offset).collect();
    offsets.sort_unstable();
    let (median, online) = (*offsets.get(offsets.len() / 2)?, offsets.len());
    let how = clock::discrepancy(median.saturating_neg())?;
    let agreeing = offsets.iter().filter(|offset| offset.abs_diff(median) <= clock::TOLERANCE).count();
    (agreeing > 1 && agreeing * 2 > online)
        .then(|| format!("the coordinator's clock is wrong: it is {how} that of {agreeing} of {online} online nodes"))
}
