//! `muster release`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Subcommand;
use muster_shared::text;
use reqwest::Method;

use super::client::Client;
use super::output::{list, say, show, table, yes_no};
use crate::api::views::ReleaseView;

#[derive(Subcommand)]
pub enum ReleaseCommand {
    /// Register an agent binary; its commit and architecture are read from it
    Add {
        /// A build of muster-agent
        binary: PathBuf,
    },
    /// List the agent binaries that the coordinator has
    List,
}

pub async fn run(client: &Client, command: ReleaseCommand, json: bool) -> Result<()> {
    match command {
        ReleaseCommand::Add { binary } => add(client, &binary, json).await,
        ReleaseCommand::List => show(json, &client.get::<Vec<_>>(&["releases"]).await?, |all| print(all)),
    }
}

async fn add(client: &Client, path: &Path, json: bool) -> Result<()> {
    let add = async {
        let binary = crate::fleet::typed::read(path, crate::api::MAX_REQUEST as u64)?;
        client.send::<ReleaseView>(client.request(Method::POST, &["releases"])?.body(binary)).await
    };
    let release = add.await.with_context(|| format!("cannot add {}", path.display()))?;
    show(json, &release, |release| {
        let commit = release.commit.short();
        let next = if release.wanted {
            "It is the wanted one.".to_owned()
        } else {
            format!("[agent] commit = \"{commit}\" asks for it.")
        };
        say(format!("Added agent {commit} for {}. {next}", release.arch));
    })
}

fn print(releases: &[ReleaseView]) {
    let row = |r: &ReleaseView| {
        let note = r.failure.as_ref().map(|why| format!("failed on {why}"));
        [
            r.commit.short(),
            r.arch.to_string(),
            r.version.clone(),
            text::bytes(r.size_bytes),
            format!("{:.12}", r.hash),
            yes_no(r.wanted),
            r.nodes.to_string(),
            list(note),
        ]
    };
    table("", ["COMMIT", "ARCH", "VERSION", "SIZE", "HASH", "WANTED", "NODES", "NOTE"], releases.iter().map(row));
}
