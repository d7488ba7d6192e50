//! `muster backup` and `muster restore`.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use axum::body::Bytes;
use clap::Args;
use muster_shared::{durable, text};
use reqwest::Method;
use tokio::sync::mpsc;

use super::client::Client;
use super::output::{self, counted, remark};
use super::{Usage, stdout};
use crate::backup::archive::{self, Summary};
use crate::daemon::sockets::DEFAULT_STATE_DIR;
use crate::store::Location;

#[derive(Args)]
pub struct Restore {
    /// What `muster backup` wrote; "-" is standard input
    file: PathBuf,
    #[command(flatten)]
    location: Location,
}

/// Passes on what comes from the coordinator, so that it is checked as it is written.
struct Tap<W> {
    chunks: mpsc::Receiver<Bytes>,
    chunk: Bytes,
    out: W,
}

impl<W: Write> Read for Tap<W> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        while self.chunk.is_empty() {
            let Some(chunk) = self.chunks.blocking_recv() else { return Ok(0) };
            self.out.write_all(&chunk)?;
            self.chunk = chunk;
        }
        let count = bytes.len().min(self.chunk.len());
        bytes[..count].copy_from_slice(&self.chunk.split_to(count));
        Ok(count)
    }
}

async fn download(client: &Client, out: impl Write + Send + 'static) -> Result<Summary> {
    let mut response = client.open(client.request(Method::POST, &["backup"])?).await?;
    let (sender, chunks) = mpsc::channel(4);
    let checked = tokio::task::spawn_blocking(move || {
        let mut tap = Tap { chunks, chunk: Bytes::new(), out };
        let contents = archive::read(&mut tap, |_| Ok(()))?;
        tap.out.flush().map(|()| contents.summary).map_err(anyhow::Error::from)
    });
    while let Some(chunk) = response.chunk().await.context("the coordinator went away")? {
        if sender.send(chunk).await.is_err() {
            break;
        }
    }
    drop(sender);
    checked.await?
}

async fn save(client: &Client, path: &Path) -> Result<Summary> {
    if path.symlink_metadata().is_ok_and(|found| !found.is_file()) {
        bail!("it is not a regular file; `muster backup -` writes to standard output");
    }
    let directory = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let draft = tempfile::Builder::new().prefix(".muster-backup-").tempfile_in(directory)?;
    let summary = download(client, draft.as_file().try_clone()?).await?;
    draft.as_file().sync_all()?;
    // An earlier backup is worth more than one with gaps.
    let path = if summary.lacks.is_empty() { path.to_owned() } else { path.with_added_extension("incomplete") };
    draft.persist(&path)?;
    durable::sync_parent(&path)?;
    Ok(summary)
}

fn describe(summary: &Summary) -> String {
    let nodes = counted(summary.nodes, "node");
    match (&summary.fleet, summary.revision) {
        (Some(fleet), Some(revision)) => format!("fleet {fleet} at revision {revision}, with {nodes}"),
        _ => "a coordinator with no fleet yet".to_owned(),
    }
}

pub async fn backup(client: &Client, path: &Path, json: bool) -> Result<ExitCode> {
    let is_piped = path == Path::new("-");
    if is_piped && (json || io::stdout().is_terminal()) {
        bail!(Usage("`muster backup -` needs standard output for itself; redirect it, and give no --json".into()));
    }
    let summary = match is_piped {
        true => match download(client, stdout::Stream).await {
            // A reader that has left gets no complaint, but half a backup is no success.
            Err(_) if stdout::has_failed() => return Ok(ExitCode::FAILURE),
            summary => summary.context("the backup is not whole")?,
        },
        false => save(client, path).await.with_context(|| format!("cannot back up to {}", path.display()))?,
    };
    summary.warnings.iter().for_each(|warning| remark(format!("warning: {warning}")));
    if json {
        output::json(&summary)?;
    }
    remark(format!(
        "Backed up {}.\nThe backup holds the fleet's keys and secrets, unencrypted: whoever reads it can be root on every node.",
        describe(&summary)
    ));
    if !summary.lacks.is_empty() {
        let place = if is_piped { String::new() } else { format!(", and is in {}.incomplete", path.display()) };
        bail!("the backup can be restored{place}, but {}\nnext:  `muster doctor`", text::some_of(&summary.lacks));
    }
    Ok(ExitCode::SUCCESS)
}

pub fn restore(state_dir: Option<&Path>, Restore { file, location }: Restore, json: bool) -> Result<()> {
    if super::client::is_remote() {
        let why = "a restore writes a state directory on this machine, and cannot go through MUSTER_SERVER";
        bail!(Usage(format!("{why}\nnext:  run it on the coordinator's host, without that variable")));
    }
    let open = || -> io::Result<File> {
        let mut source: Box<dyn Read> = match file == Path::new("-") {
            true => Box::new(io::stdin()),
            false if file.is_file() => return File::open(&file),
            false => Box::new(File::open(&file)?),
        };
        // It is read twice: first to check it. The copy has no name, and goes with this process.
        let mut copy = tempfile::tempfile()?;
        io::copy(&mut source, &mut copy)?;
        copy.rewind().map(|()| copy)
    };
    let backup = open().with_context(|| format!("cannot read {}", file.display()))?;
    let directory = std::path::absolute(state_dir.unwrap_or(Path::new(DEFAULT_STATE_DIR)))?;
    let summary = crate::backup::restore(backup, &directory, &location)?;
    summary.lacks.iter().for_each(|lack| remark(format!("warning: when the backup was made, {lack}")));
    output::show(json, &summary, |summary| {
        output::say(format!(
            "Restored {}, as of {}.\n\
             1. Make sure that the old coordinator stays off, and start `muster serve` where {} leads.\n\
             2. Watch the nodes call, with `muster status`. None is changed yet.\n\
             3. `muster plan` and `muster apply` your newest fleet file.\n\
             4. Make new join tokens and API tokens: those in the backup are revoked.",
            describe(summary),
            output::moment(summary.created_at),
            text::some_of(&summary.addresses),
        ))
    })
}
