//! A notice as JSON: fields for programs, and a `text` that chats show.

use jiff::Timestamp;
use muster_shared::names::Name;
use muster_shared::text;
use serde::Serialize;

use crate::world::{Absentee, Failover, News, Notice};

/// The most nodes or failovers that the text names.
const MOST_NAMED: usize = 8;

#[derive(Serialize)]
pub struct Body<'a> {
    id: &'a str,
    fleet: &'a Name,
    at: Timestamp,
    text: String,
    #[serde(flatten)]
    news: &'a News,
}

impl<'a> Body<'a> {
    pub fn of(fleet: &'a Name, Notice { id, at, news, .. }: &'a Notice) -> Self {
        Self { id, fleet, at: *at, text: format!("Fleet {fleet}: {}", sentence(news)), news }
    }
}

fn sentence(news: &News) -> String {
    let names = |nodes: &[Absentee], count| some_of(nodes.iter().map(|node| quoted(node.name.as_str())), count);
    let moves = |failovers: &[Failover], count| {
        let each =
            failovers[failovers.len().saturating_sub(MOST_NAMED)..].iter().map(|Failover { vip, from, to, .. }| {
                format!("{} from {} to {}", quoted(vip), quoted(from.as_str()), quoted(to.as_str()))
            });
        some_of(each, count)
    };
    match news {
        News::RolloutHalted { revision, node, reason } => {
            format!("the rollout of revision {revision} halted at {}: {}", quoted(node.as_str()), quoted(reason))
        }
        News::VipFailover { count: 1, failovers } => format!("a VIP failed over: {}", moves(failovers, 1)),
        News::VipFailover { count, failovers } => format!("{count} failovers of VIPs: {}", moves(failovers, *count)),
        News::NodeLost { count: 1, nodes } => format!("node {} is lost", names(nodes, 1)),
        News::NodeLost { count, nodes } => format!("{count} nodes are lost: {}", names(nodes, *count)),
        News::NodeBack { count: 1, nodes } => format!("node {} is back", names(nodes, 1)),
        News::NodeBack { count, nodes } => format!("{count} nodes are back: {}", names(nodes, *count)),
        News::Test { author } => format!("a test of this webhook, by {}", quoted(author)),
    }
}

fn some_of(items: impl Iterator<Item = String>, count: usize) -> String {
    let named: Vec<_> = items.take(MOST_NAMED).collect();
    match count.saturating_sub(named.len()) {
        0 => named.join(", "),
        more => format!("{} and {more} more", named.join(", ")),
    }
}

/// As code, where a node's words cannot become a link or call a whole channel.
fn quoted(words: &str) -> String {
    let words = text::clip(&text::one_line(words), 500).replace('`', "'");
    format!("`{}`", words.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_node_says_stays_text_in_a_chat() {
        let reason = "`@all`\n<!channel> & more".to_owned();
        assert_eq!(
            sentence(&News::RolloutHalted { revision: 7, node: "web-1".parse().unwrap(), reason }),
            "the rollout of revision 7 halted at `web-1`: `'@all' &lt;!channel&gt; &amp; more`"
        );
    }
}
