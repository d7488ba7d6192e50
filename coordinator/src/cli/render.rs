//! `muster render`.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Args;
use muster_shared::names::NodePath;

use super::client::Client;
use super::output::{remark, say, show};
use super::{fleet_file, stdout};
use crate::api::plans::RenderRequest;
use crate::engine::Shown;

#[derive(Args)]
pub struct Render {
    /// The fleet file
    fleet: PathBuf,
    /// The node's name
    node: String,
    /// The file's path on the node
    path: NodePath,
}

pub async fn run(state_dir: Option<&Path>, Render { fleet, node, path }: Render, json: bool) -> Result<()> {
    let (bundle, client) = (fleet_file::load(&fleet)?, Client::new(state_dir)?);
    let request = RenderRequest { fleet: client.upload(bundle).await?, node, path };
    show(json, &client.post(&["render"], &request).await?, |shown: &Shown| {
        shown.warnings.iter().for_each(|warning| remark(format!("warning: {warning}")));
        match io::stdout().is_terminal() {
            true => say(shown.content.strip_suffix('\n').unwrap_or(&shown.content)),
            false => stdout::write(shown.content.as_bytes()),
        }
    })
}
