//! `muster events`.

use std::time::Duration;

use anyhow::Result;
use reqwest::Method;

use super::client::{Client, Unreachable};
use super::output::{self, moment, say, show};
use super::stdout;
use crate::world::Event;

pub async fn run(client: &Client, follow: bool, node: Option<String>, limit: usize, json: bool) -> Result<()> {
    let request = || Ok::<_, anyhow::Error>(client.request(Method::GET, &["events"])?.query(&[("node", &node)]));
    // With --limit 0, one event is still needed to know where to go on from.
    let mut events: Vec<Event> = client.send(request()?.query(&[("limit", limit.max(follow.into()))])).await?;
    if !follow {
        return show(json, &events, |events| events.iter().for_each(print));
    }
    let mut after = events.last().map_or(0, |event| event.id);
    events.truncate(limit);
    stdout::while_read(async {
        loop {
            for event in &events {
                if json { output::json_line(event)? } else { print(event) }
            }
            events = match client.send(request()?.query(&[("after", after)])).await {
                Err(error) if error.is::<Unreachable>() => {
                    tokio::time::sleep(Duration::from_secs(1)).await;
                    Vec::new()
                }
                newer => newer?,
            };
            after = events.last().map_or(after, |event| event.id);
        }
    })
    .await
}

pub fn print(event: &Event) {
    let node = event.node.as_ref().map_or(String::new(), |node| format!("{node}: "));
    let author = event.author.as_ref().map_or(String::new(), |author| format!(" (by {author})"));
    say(format!("{}  {:11}  {node}{}{author}", moment(event.at), event.kind.to_string(), event.message));
}
