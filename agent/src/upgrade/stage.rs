//! Gets a release's binary onto the disk, and checks it without running it.

use std::fs::{self, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use muster_shared::blob::{self, Blob, Hash};
use muster_shared::desired::Release;
use muster_shared::durable;
use muster_shared::names::Arch;
use muster_shared::stamp::Stamp;
use tokio::task::spawn_blocking;

use crate::host::executable;
use crate::launcher::contract::{INCOMING, OWN_BINARY};
use crate::layout::Layout;
use crate::link::channel::Channel;
use crate::link::transfer;

/// An agent is read into memory to be checked.
const MAX_BINARY: u64 = 512 << 20;

/// A fault of the binary itself, which no second attempt can mend.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unfit(String);

/// Removes what earlier transfers left, but for those of one binary.
pub fn sweep(layout: &Layout, keep: Option<Hash>) {
    let keep = keep.map(|hash| hash.to_string());
    for entry in fs::read_dir(layout.state(INCOMING)).into_iter().flatten().flatten() {
        if !keep.as_ref().is_some_and(|keep| entry.file_name().to_string_lossy().starts_with(keep)) {
            let _ = fs::remove_file(entry.path());
        }
    }
}

/// Leaves the binary where the launcher looks for it. `base` is the running binary, and `arch` its architecture.
pub async fn stage(
    layout: &Layout,
    channel: &Channel,
    release: &Release,
    binary: Blob,
    base: Hash,
    arch: &Arch,
) -> Result<()> {
    if binary.size > MAX_BINARY {
        return Err(
            Unfit(format!("at {} it is too large for an agent", muster_shared::text::bytes(binary.size))).into()
        );
    }
    let directory = layout.state(INCOMING);
    durable::create_directory(&directory)?;
    let path = directory.join(binary.hash.to_string());
    let partial = path.with_extension("part");
    if !path.exists() {
        transfer::ensure_room(&directory, binary.size.saturating_sub(partial.metadata().map_or(0, |file| file.len())))?;
        // A whole transfer that has begun means that the delta was no use.
        if !partial.exists() && binary.size <= blob::MAX_DELTA_INPUT {
            let delta = path.with_extension(format!("from-{base:.16}"));
            match rebuild(channel, binary, base, &delta, partial.clone()).await {
                Err(error) if channel.is_closed() => return Err(error),
                Err(error) => tracing::info!("fetching the whole binary, for want of a delta: {error:#}"),
                Ok(()) => {}
            }
            let _ = fs::remove_file(delta);
        }
        transfer::fetch_blob(channel, binary, &partial).await?;
        fs::set_permissions(&partial, Permissions::from_mode(0o700))?;
        fs::File::open(&partial)?.sync_all()?;
        fs::rename(&partial, &path)?;
        durable::sync_parent(&path)?;
    }
    let (release, arch) = (release.clone(), arch.clone());
    spawn_blocking(move || {
        executable::evict(&path);
        let mut bytes = Vec::new();
        executable::open(&path)?.read_to_end(&mut bytes)?;
        if Blob::of(&bytes) != binary {
            fs::remove_file(&path)?;
            anyhow::bail!("it was damaged on disk");
        }
        Ok(inspect(&bytes, &release, &arch)?)
    })
    .await?
}

async fn rebuild(channel: &Channel, binary: Blob, base: Hash, delta: &Path, partial: PathBuf) -> Result<()> {
    transfer::fetch_delta(channel, binary, base, delta).await?;
    let delta = delta.to_owned();
    let rebuilt = spawn_blocking(move || -> io::Result<()> {
        let bytes = blob::apply_delta(&fs::read(OWN_BINARY)?, &fs::read(delta)?, binary)?;
        durable::replace(&partial, &bytes, 0o600)
    });
    Ok(rebuilt.await??)
}

fn inspect(bytes: &[u8], release: &Release, arch: &Arch) -> Result<(), Unfit> {
    let stamp = Stamp::of_agent(bytes).map_err(|error| Unfit(error.to_string()))?;
    if stamp.arch != *arch {
        Err(Unfit(format!("it is built for {}, and this machine is {arch}", stamp.arch)))
    } else if !stamp.commit.answers_to(&release.commit) {
        Err(Unfit(format!("it is stamped with commit {}, not {}", stamp.commit, release.commit)))
    } else {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use muster_shared::stamp;

    use super::*;

    #[test]
    fn only_a_whole_agent_of_the_wanted_commit_and_this_architecture_is_tried() {
        let arch: Arch = "x86_64".parse().unwrap();
        let commit = "wanted".parse().unwrap();
        let release = Release { commit, arch: arch.clone(), binary: None, trial_timeout: Duration::ZERO, asked_in: 1 };
        let binary = |commit, arch| {
            let mut bytes =
                [b"\x7fELF\x02\x01".as_slice(), &[0; 58], &stamp::encode([stamp::AGENT, commit, "1", arch])].concat();
            let length = bytes.len() as u64;
            bytes[0x28..0x30].copy_from_slice(&length.to_le_bytes());
            bytes
        };
        let verdict = |bytes: &[u8]| inspect(bytes, &release, &arch).map_err(|unfit| unfit.0);
        assert_eq!(verdict(&binary("wanted", "x86_64")), Ok(()));
        assert!(verdict(&binary("wanted", "aarch64")).unwrap_err().contains("built for aarch64"));
        assert!(verdict(&binary("other", "x86_64")).unwrap_err().contains("commit other"));
        assert!(verdict(&binary("wanted", "x86_64")[..200]).unwrap_err().contains("cut short"));
    }
}
