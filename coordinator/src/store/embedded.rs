//! The default store: one redb file.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition, TableError};

use super::{Store, Write};

const RECORDS: TableDefinition<'_, &str, &[u8]> = TableDefinition::new("records");

pub struct Embedded(Database);

impl Embedded {
    pub fn open(path: &Path) -> Result<Self> {
        let open = || -> Result<Database> {
            let mut builder = Database::builder();
            // Records are read once, at the start.
            builder.set_cache_size(4 << 20);
            if !path.try_exists()? {
                // redb refuses a file that it died while creating, so the real name appears only once it is whole.
                let draft = path.with_added_extension("new");
                File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
                drop(builder.create(&draft)?);
                std::fs::rename(&draft, path)?;
                muster_shared::durable::sync_parent(path)?;
            }
            Ok(builder.open(path)?)
        };
        open().map(Self).with_context(|| format!("cannot open the store {}", path.display()))
    }
}

impl Store for Embedded {
    fn range(&mut self, prefix: &str) -> Result<Vec<(String, Vec<u8>)>> {
        let transaction = self.0.begin_read()?;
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
        let transaction = self.0.begin_write()?;
        let mut table = transaction.open_table(RECORDS)?;
        for (key, value) in &writes {
            match value {
                Some(value) => drop(table.insert(key.as_str(), value.as_slice())?),
                None => drop(table.remove(key.as_str())?),
            }
        }
        drop(table);
        Ok(transaction.commit()?)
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
}
