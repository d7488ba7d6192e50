//! The default store: one redb file.
//!
//! Nothing is written to the file before the first commit. So one that is damaged, or holds records of a newer format,
//! stays byte for byte as it was, and a full disk keeps nobody from reading.

mod overlay;

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::OpenOptionsExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use redb::{
    Builder, Database, DatabaseError, MultimapTableHandle, ReadableDatabase, ReadableTable, StorageError,
    TableDefinition, TableError, TableHandle,
};

use self::overlay::Overlay;
use super::{Store, Write};

const RECORDS: TableDefinition<'_, &str, &[u8]> = TableDefinition::new("records");
const NEWER: &str = "run the newer Muster that wrote it";

pub struct Embedded {
    path: PathBuf,
    access: Access,
}

enum Access {
    /// After an error redb refuses all work until it is opened again.
    Closed,
    Reading(Database),
    Writing(Database),
}

fn builder() -> Builder {
    let mut builder = Database::builder();
    // Records are read once, at the start.
    builder.set_cache_size(4 << 20);
    builder
}

/// redb refuses a file that it died while creating, so the real name appears only once it is whole.
fn create(path: &Path) -> Result<()> {
    let draft = path.with_added_extension("new");
    File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
    builder().create(&draft).and_then(Database::close).inspect_err(|_| _ = fs::remove_file(&draft))?;
    fs::rename(&draft, path)?;
    Ok(muster_shared::durable::sync_parent(path)?)
}

/// Verifies the checksum of every page, which redb otherwise trusts.
fn inspect(path: &Path) -> Result<Database> {
    let damaged = |how: &str| anyhow!("it is damaged ({how}); move it away, and restore a backup");
    // Only for the sake of its locks.
    let file = File::options().read(true).write(true).open(path)?;
    if file.metadata()?.len() == 0 {
        return Err(damaged("it is empty"));
    }
    let overlay = Overlay::over(file)?;
    let open = AssertUnwindSafe(|| builder().set_check_integrity_on_open(true).create_with_backend(overlay));
    let database = match catch_unwind(open).map_err(|_| damaged("its structure makes no sense"))? {
        Ok(database) => database,
        Err(DatabaseError::Storage(StorageError::Io(error)))
            if !matches!(error.kind(), ErrorKind::InvalidData | ErrorKind::UnexpectedEof) =>
        {
            return Err(error.into());
        }
        Err(DatabaseError::DatabaseAlreadyOpen | DatabaseError::LockProtocolMismatch) => {
            bail!("another program has it open")
        }
        Err(error) => return Err(damaged(&error.to_string())),
    };
    let transaction = database.begin_read()?;
    let plain = transaction.list_tables()?.map(|table| table.name().to_owned());
    let others = transaction.list_multimap_tables()?.map(|table| table.name().to_owned());
    if let Some(name) = plain.filter(|name| name != RECORDS.name()).chain(others).next() {
        bail!("it has the table {name:?}, which this build does not know; {NEWER}");
    }
    Ok(database)
}

impl Embedded {
    pub fn open(path: &Path) -> Result<Self> {
        let open = || {
            if !path.try_exists()? {
                create(path)?;
            }
            inspect(path)
        };
        let database = open().with_context(|| format!("cannot open the store {}", path.display()))?;
        Ok(Self { path: path.to_owned(), access: Access::Reading(database) })
    }

    fn reader(&mut self) -> Result<&Database> {
        if matches!(self.access, Access::Closed) {
            let database = inspect(&self.path).with_context(|| format!("cannot read {}", self.path.display()))?;
            self.access = Access::Reading(database);
        }
        match &self.access {
            Access::Reading(database) | Access::Writing(database) => Ok(database),
            Access::Closed => bail!("the store is closed"),
        }
    }

    /// It stays closed if this fails, and so is opened afresh for the next attempt.
    fn write(&mut self, writes: &[Write]) -> Result<()> {
        let database = match std::mem::replace(&mut self.access, Access::Closed) {
            Access::Writing(database) => database,
            view => {
                drop(view);
                builder().open(&self.path)?
            }
        };
        let mut transaction = database.begin_write()?;
        // Otherwise redb takes damage to the last commit for a crash in the middle of it, and silently drops it.
        transaction.set_two_phase_commit(true);
        let mut table = transaction.open_table(RECORDS)?;
        for (key, value) in writes {
            match value {
                Some(value) => drop(table.insert(key.as_str(), value.as_slice())?),
                None => drop(table.remove(key.as_str())?),
            }
        }
        drop(table);
        transaction.commit()?;
        self.access = Access::Writing(database);
        Ok(())
    }
}

impl Store for Embedded {
    fn range(&mut self, prefix: &str) -> Result<Vec<(String, Vec<u8>)>> {
        let transaction = self.reader()?.begin_read()?;
        let table = match transaction.open_table(RECORDS) {
            Err(TableError::TableDoesNotExist(_)) => return Ok(Vec::new()),
            table => table?,
        };
        let mut records = Vec::new();
        for record in table.range(prefix..)? {
            let (key, value) = record?;
            if !key.value().starts_with(prefix) {
                break;
            }
            records.push((key.value().to_owned(), value.value().to_vec()));
        }
        Ok(records)
    }

    fn commit(&mut self, writes: Vec<Write>) -> Result<()> {
        self.write(&writes).with_context(|| format!("cannot write {}", self.path.display()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_was_committed_is_there_after_reopening() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("state.redb");
        let put = |key: &str| (key.to_owned(), Some(key.as_bytes().to_vec()));
        let mut store = Embedded::open(&path).unwrap();
        assert_eq!(store.range("").unwrap(), []);
        assert!(format!("{:#}", Embedded::open(&path).err().unwrap()).contains("has it open"));
        store.commit(vec![put("b/2"), put("b/1"), put("a/1"), put("c/1"), put("b/3")]).unwrap();
        store.commit(vec![("b/3".to_owned(), None)]).unwrap();
        drop(store);

        let found = Embedded::open(&path).unwrap().range("b/").unwrap();
        assert_eq!(found, [("b/1".to_owned(), b"b/1".to_vec()), ("b/2".to_owned(), b"b/2".to_vec())]);
    }

    #[test]
    fn a_damaged_file_is_refused_and_left_alone() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("state.redb");
        for content in ["", "not a database"] {
            std::fs::write(&path, content).unwrap();
            assert!(Embedded::open(&path).is_err());
            assert_eq!(std::fs::read_to_string(&path).unwrap(), content);
        }
    }

    /// What a crash leaves is the case in which redb would go back to an earlier commit.
    #[test]
    fn a_flipped_byte_is_refused_or_harmless_and_never_costs_a_commit() {
        let directory = tempfile::tempdir().unwrap();
        let (path, copy) = (directory.path().join("state.redb"), directory.path().join("copy"));
        let mut store = Embedded::open(&path).unwrap();
        for number in 0..4 {
            store.commit(vec![(format!("key/{number}"), Some(vec![b'a' + number; 3000]))]).unwrap();
        }
        let (records, crashed) = (store.range("").unwrap(), fs::read(&path).unwrap());
        drop(store);
        for whole in [crashed, fs::read(&path).unwrap()] {
            let used = (0..whole.len()).step_by(4096).filter(|start| whole[*start] != 0);
            let places = (0..320).step_by(7).chain(used.flat_map(|start| [start, start + 2, start + 40, start + 2000]));
            let mut refused = 0;
            for place in places {
                let mut bytes = whole.clone();
                bytes[place] ^= 0x55;
                fs::write(&copy, &bytes).unwrap();
                match Embedded::open(&copy) {
                    Ok(mut store) => assert!(store.range("").unwrap() == records, "byte {place}"),
                    Err(error) => {
                        assert!(format!("{error:#}").contains("restore a backup"), "byte {place}: {error:#}");
                        refused += 1;
                    }
                }
                assert!(fs::read(&copy).unwrap() == bytes, "byte {place}");
            }
            assert!(refused > 10, "{refused}");
        }
    }

    #[test]
    fn a_table_of_a_newer_build_is_refused() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("state.redb");
        let database = Database::create(&path).unwrap();
        let transaction = database.begin_write().unwrap();
        transaction.open_table(TableDefinition::<u8, u8>::new("later")).unwrap();
        transaction.commit().unwrap();
        drop(database);
        let before = fs::read(&path).unwrap();
        let error = format!("{:#}", Embedded::open(&path).err().unwrap());
        assert!(error.contains("state.redb") && error.contains("\"later\"") && error.contains(NEWER), "{error}");
        assert!(fs::read(&path).unwrap() == before);
    }
}
