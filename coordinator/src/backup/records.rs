//! A store's records at one moment, in memory.

use std::collections::BTreeMap;

use anyhow::{Context, Result};

use crate::pki::{Authority, Keys};
use crate::store::vault::Vault;
use crate::store::{Store, Write};
use crate::world::World;

#[derive(Default, Clone, PartialEq, Debug)]
pub struct Records(pub BTreeMap<String, Vec<u8>>);

impl Store for Records {
    fn range(&mut self, prefix: &str) -> Result<Vec<(String, Vec<u8>)>> {
        let within = self.0.range(prefix.to_owned()..).take_while(|(key, _)| key.starts_with(prefix));
        Ok(within.map(|(key, value)| (key.clone(), value.clone())).collect())
    }

    fn commit(&mut self, writes: Vec<Write>) -> Result<()> {
        for (key, value) in writes {
            match value {
                Some(value) => self.0.insert(key, value),
                None => self.0.remove(&key),
            };
        }
        Ok(())
    }
}

impl Records {
    pub fn of(store: &mut dyn Store) -> Result<Self> {
        Ok(Self(store.range("")?.into_iter().collect()))
    }

    pub fn check_key(&mut self, key_file: &[u8]) -> Result<()> {
        let keys = Keys::load(self)?.context("the fleet's keys are not among the records")?;
        Authority::open(&keys, &Vault::from_key_file(key_file).context("cannot read the state key")?).map(drop)
    }

    /// Reads them as a coordinator would that starts with this key file.
    pub fn open(&mut self, key_file: &[u8]) -> Result<World> {
        self.check_key(key_file)?;
        World::load(self)
    }
}
