//! The JSON files of the state directory.
//!
//! An agent reads what any earlier release has stored, and stores what its rollback target can read. So a field may be
//! added, with a default, and none may go or change. `record/tests/` has each file as the first release wrote it.

#[cfg(test)]
pub(crate) mod tests;

use std::io::{self, ErrorKind};
use std::path::Path;

use muster_shared::durable::{self, Stored};

use crate::layout::Layout;

/// Something stored under a fixed name in the state directory.
pub trait Record: Stored {
    const FILE: &str;

    /// An error names the file and the next step.
    fn read(layout: &Layout) -> io::Result<Option<Self>> {
        Self::load(&layout.state(Self::FILE)).map_err(|error| advise(error, Self::FILE))
    }

    /// For what the agent can do without, and finds out again.
    fn read_or_default(layout: &Layout) -> Self
    where
        Self: Default,
    {
        Self::read(layout).inspect_err(complain).ok().flatten().unwrap_or_default()
    }

    /// A file that is damaged or of a newer format is not overwritten, but set aside.
    fn write(&self, layout: &Layout) -> io::Result<()> {
        let path = layout.state(Self::FILE);
        if Self::load(&path).is_err_and(|error| error.kind() == ErrorKind::InvalidData) {
            set_aside(&path)?;
        }
        self.save(&path)
    }
}

fn complain(error: &io::Error) {
    tracing::error!("{error}");
}

/// Adds the next step to an error that says that this file of the state directory is damaged or newer.
pub(crate) fn advise(error: io::Error, name: &str) -> io::Error {
    let step = match name {
        _ if error.kind() != ErrorKind::InvalidData => return error,
        "identity.json" => "restore it from a backup, or move it away and join again with a new token",
        "join.json" => "move it away; a machine that has not joined then needs its token again",
        "departure.json" | "rejection.json" => "move it away, and the coordinator is asked again",
        "desired.json" => "move it away, and the state is fetched again",
        "ledger" => "restore it from a backup, or move it away, and Muster forgets what that resource replaced",
        "directories.json" => "move it away, and the directories that Muster has made so far stay for good",
        "slots.json" => "move it away and restart the agent, which then upgrades again",
        "pause.json" => "the agent stays paused until `muster-agent resume`",
        "exports.json" => "move it away, and have the node's programs export their records again",
        _ => "the agent does without it, and sets it aside when it has a new one",
    };
    io::Error::new(error.kind(), format!("{error}; {step}"))
}

/// Keeps a file that is about to be replaced under a second name, which nothing reads or removes.
pub(crate) fn set_aside(path: &Path) -> io::Result<()> {
    let mut number = 1;
    loop {
        let aside = path.with_added_extension(format!("aside-{number}"));
        match std::fs::hard_link(path, &aside) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                // An earlier attempt got this far, and then found the disk full.
                if std::fs::read(&aside)? == std::fs::read(path)? {
                    return Ok(());
                }
                number += 1;
            }
            Err(error) => {
                return Err(io::Error::new(error.kind(), format!("cannot keep {}: {error}", aside.display())));
            }
            Ok(()) => {
                tracing::warn!("{} is replaced; what it held is kept as {}", path.display(), aside.display());
                return durable::sync_parent(&aside);
            }
        }
    }
}

/// Makes a type a [`Record`], and gives it a test of the same name: its file in `record/tests/` opens whole.
macro_rules! record {
    ($type:ident, $file:literal) => {
        impl muster_shared::durable::Stored for $type {
            const FORMAT: u32 = 1;
        }

        impl $crate::record::Record for $type {
            const FILE: &str = $file;
        }

        #[test]
        #[allow(non_snake_case)]
        fn $type() {
            let released = include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/src/record/tests/", $file));
            $crate::record::tests::assert_opens_whole::<$type>(released);
        }
    };
}
pub(crate) use record;
