//! The names that a template can use. Each notes that it was read.

use std::collections::{BTreeSet, HashSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use minijinja::value::{Enumerator, Kwargs, Object, ValueKind};
use minijinja::{Error, State, Value};
use muster_shared::names::Name;

use super::{invalid, lines};
use crate::fleet::{ExportFilter, Fleet, SecretRef};
use crate::plan::exports::{Found, Index, Input, RecordId};
use crate::world::Unsealed;

/// What a render looked at.
#[derive(Debug, Clone, Default)]
pub struct Reads {
    /// The fields of `node`. Nodes that agree in these get the same output.
    pub fields: BTreeSet<String>,
    /// `node` as a whole.
    pub whole_node: bool,
    pub inputs: BTreeSet<Input>,
    pub secrets: BTreeSet<Name>,
    pub(super) missing_secret: bool,
    /// All that `exports()` matched, whether or not the template was let see it.
    pub(super) records: Vec<Found>,
    /// It asked a record for a field that none has, which is no record's fault.
    pub(super) misread: bool,
}

#[derive(Debug, Clone, Default)]
pub struct Notes(Arc<Mutex<Reads>>);

impl Notes {
    pub fn lock(&self) -> MutexGuard<'_, Reads> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Gives the nodes of each pool.
pub trait Rosters: Send + Sync + std::fmt::Debug {
    fn roster(&self, pool: &Name) -> Option<Value>;
}

#[derive(Debug, Clone)]
pub struct Inputs {
    pub node: Value,
    /// Names that are the same for every node.
    pub globals: Value,
    pub fleet: Arc<Fleet>,
    pub pools: Arc<dyn Rosters>,
    pub exports: Arc<Index>,
    pub secrets: Unsealed,
}

pub fn root(inputs: Inputs, only: Option<HashSet<RecordId>>) -> (Value, Notes) {
    let notes = Notes::default();
    (Value::from_object(Root { inputs, only, notes: notes.clone() }), notes)
}

#[derive(Debug)]
struct Root {
    inputs: Inputs,
    only: Option<HashSet<RecordId>>,
    notes: Notes,
}

impl Object for Root {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        let root = self.clone();
        Some(match key.as_str()? {
            "node" => Value::from_object(Node(root)),
            "vars" => return Arc::new(Node(root)).get_value(key),
            "pools" => Value::from_object(Pools(root)),
            "secret" => Value::from_function(move |name: &str| root.secret(name)),
            "exports" => Value::from_function(move |state: &State, filter: Kwargs| root.exports(state, &filter)),
            _ => return self.inputs.globals.get_item(key).ok().filter(|value| !value.is_undefined()),
        })
    }
}

impl Root {
    fn secret(&self, name: &str) -> Result<String, Error> {
        let name: Name = name.parse().map_err(|_| invalid("that is not the name of a secret"))?;
        let value = self.inputs.secrets.text(&SecretRef::Named(name.clone()));
        let mut reads = self.notes.lock();
        reads.secrets.insert(name);
        reads.missing_secret |= value.is_err();
        // The name may have been made from a secret that was read before.
        let is_first = reads.secrets.len() == 1;
        value.map(str::to_owned).map_err(|why| if is_first { invalid(why) } else { invalid("a secret is not set") })
    }

    fn exports(&self, state: &State, arguments: &Kwargs) -> Result<Value, Error> {
        let mut filter = ExportFilter::default();
        let mut matches_nothing = false;
        let ExportFilter { kinds, pools, nodes, names } = &mut filter;
        for (key, part) in [("kind", kinds), ("pool", pools), ("node", nodes), ("name", names)] {
            if arguments.has(key) {
                *part = texts(&arguments.get(key)?)
                    .ok_or_else(|| invalid(format!("`{key}` must be text, or a list of texts")))?;
                matches_nothing |= part.is_empty();
            }
        }
        arguments.assert_all_used()?;
        if let Some(pool) = filter.pools.iter().find(|pool| !self.inputs.fleet.pools.contains_key(pool.as_str())) {
            return Err(invalid(format!("there is no pool {pool}")));
        }
        if matches_nothing {
            return Ok(Vec::<Value>::new().into());
        }
        let found = self.inputs.exports.find(&filter, Some(&self.inputs.fleet));
        state.consume_fuel(found.len() as u64 * 2)?;
        let seen = found.iter().filter(|found| self.only.as_ref().is_none_or(|only| only.contains(&found.id())));
        let record = |found: &Found| Record {
            found: found.clone(),
            fleet: self.inputs.fleet.clone(),
            notes: self.notes.clone(),
        };
        let records: Vec<_> = seen.map(record).map(Value::from_object).collect();
        let mut reads = self.notes.lock();
        reads.inputs.extend(Input::read_by(&filter));
        reads.records.extend(found);
        Ok(records.into())
    }
}

fn texts(value: &Value) -> Option<BTreeSet<String>> {
    match value.kind() {
        ValueKind::String => Some([lines::thaw(value.as_str()?)].into()),
        ValueKind::Seq | ValueKind::Iterable => {
            value.try_iter().ok()?.map(|item| item.as_str().map(lines::thaw)).collect()
        }
        _ => None,
    }
}

#[derive(Debug)]
struct Node(Arc<Root>);

impl Object for Node {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.0.notes.lock().fields.insert(key.as_str()?.to_owned());
        self.0.inputs.node.get_item(key).ok().filter(|value| !value.is_undefined())
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        self.0.notes.lock().whole_node = true;
        Enumerator::Values(self.0.inputs.node.try_iter().into_iter().flatten().collect())
    }
}

#[derive(Debug)]
struct Pools(Arc<Root>);

impl Object for Pools {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        let pool: Name = key.as_str()?.parse().ok()?;
        let roster = self.0.inputs.pools.roster(&pool)?;
        self.0.notes.lock().inputs.insert(Input::Pool(pool));
        Some(roster)
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Values(self.0.inputs.fleet.pools.keys().map(|name| name.as_str().into()).collect())
    }
}

#[derive(Debug)]
struct Record {
    found: Found,
    fleet: Arc<Fleet>,
    notes: Notes,
}

impl Object for Record {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        let (publisher, record) = (&self.found.publisher, self.found.record());
        Some(match key.as_str()? {
            "node" => publisher.name.as_str().into(),
            "pool" => publisher.pool(Some(&self.fleet))?.as_str().into(),
            "address" => publisher.address?.to_string().into(),
            "kind" => lines::freeze(&record.kind).into(),
            "name" => lines::freeze(&record.name).into(),
            "value" => lines::freeze(record.value.trim_end_matches(['\r', '\n'])).into(),
            _ => {
                self.notes.lock().misread = true;
                return None;
            }
        })
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        const FIELDS: &[&str] = &["address", "kind", "name", "node", "pool", "value"];
        Enumerator::Str(&FIELDS[usize::from(self.found.publisher.address.is_none())..])
    }
}
