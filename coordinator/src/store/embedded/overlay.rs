//! Lets redb check a file, and recover it from a crash, with no write to it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Bound;
use std::sync::{Mutex, MutexGuard, PoisonError};

use redb::backends::FileBackend;
use redb::{BackendError, StorageBackend};

/// A file that is only read, with the writes to it in memory. Opening a database makes just a few.
#[derive(Debug)]
pub struct Overlay {
    file: FileBackend,
    changes: Mutex<Changes>,
}

#[derive(Debug)]
struct Changes {
    length: u64,
    /// How much of the file shows through. Beyond that there are zeros.
    visible: u64,
    written: BTreeMap<u64, Box<[u8; PAGE]>>,
}

const PAGE: usize = 4096;

impl Overlay {
    pub fn over(file: File) -> io::Result<Self> {
        let length = file.metadata()?.len();
        Ok(Self {
            file: FileBackend::new(file),
            changes: Mutex::new(Changes { length, visible: length, written: BTreeMap::new() }),
        })
    }

    fn changes(&self) -> MutexGuard<'_, Changes> {
        self.changes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn page(&self, changes: &Changes, start: u64) -> Result<Box<[u8; PAGE]>, BackendError> {
        if let Some(page) = changes.written.get(&start) {
            return Ok(page.clone());
        }
        let mut page = Box::new([0; PAGE]);
        let stored = changes.visible.saturating_sub(start).min(PAGE as u64) as usize;
        self.file.read(start, &mut page[..stored])?;
        Ok(page)
    }
}

/// The start of the page that has this offset, the place in that page, and how much of `length` fits there.
fn locate(offset: u64, length: usize) -> (u64, usize, usize) {
    let within = (offset % PAGE as u64) as usize;
    (offset - within as u64, within, length.min(PAGE - within))
}

/// The file is locked as by any writer, so that there is only ever one.
macro_rules! locks {
    ($($name:ident -> $result:ty),*) => {$(
        fn $name(&self, start: Bound<u64>, end: Bound<u64>) -> Result<$result, BackendError> {
            self.file.$name(start, end)
        }
    )*};
}

impl StorageBackend for Overlay {
    locks!(try_lock_range -> bool, try_lock_shared_range -> bool, query_lock_range -> bool);
    locks!(lock_range -> (), lock_shared_range -> (), unlock_range -> ());

    fn close(&self) -> Result<(), BackendError> {
        self.file.close()
    }

    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.changes().length)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        let changes = self.changes();
        if offset.saturating_add(out.len() as u64) > changes.length {
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "it is cut short").into());
        }
        let mut done = 0;
        while done < out.len() {
            let (start, within, count) = locate(offset + done as u64, out.len() - done);
            out[done..done + count].copy_from_slice(&self.page(&changes, start)?[within..within + count]);
            done += count;
        }
        Ok(())
    }

    fn set_len(&self, length: u64) -> Result<(), BackendError> {
        let mut changes = self.changes();
        (changes.length, changes.visible) = (length, changes.visible.min(length));
        changes.written.retain(|start, _| *start < length);
        Ok(())
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        Ok(())
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        let (mut changes, mut done) = (self.changes(), 0);
        while done < data.len() {
            let (start, within, count) = locate(offset + done as u64, data.len() - done);
            let mut page = self.page(&changes, start)?;
            page[within..within + count].copy_from_slice(&data[done..done + count]);
            changes.written.insert(start, page);
            done += count;
        }
        Ok(())
    }
}
