//! The entries of which a node can have only one in each place: files, checks and exports.

use std::collections::BTreeMap;
use std::rc::Rc;

use muster_shared::desired::{KEEPALIVED_CONFIG, Resource, ResourceKey};

use super::files::{files, keepalived};
use super::reader::{Item, Table};
use super::selector::{Reach, Selectable};
use super::sources::Sources;
use super::{checks, exports};
use crate::fleet::limits::{MAX_ENTRIES, MAX_SELECTED};
use crate::fleet::{Entry, SecretRef};

/// The resources of one entry in the file, and what gives their content.
pub type Parsed = Option<(Vec<Resource>, Filling)>;

/// Content that only the coordinator can put in.
#[derive(Clone, Default)]
pub struct Filling {
    pub template: Option<String>,
    pub secret: Option<SecretRef>,
}

pub fn entries(root: &Table<'_>, selectable: &Selectable<'_>, sources: &mut Sources) -> Vec<Entry> {
    let mut entries: Vec<Entry> = Vec::new();
    let mut by_place: BTreeMap<ResourceKey, Rc<Reach>> = BTreeMap::new();
    let mut selected = 0;
    type Parser = fn(&Table<'_>, &mut Sources) -> Parsed;
    let export: Parser = |table, _| Some((vec![Resource::Export(exports::export(table)?)], Filling::default()));
    let check: Parser = |table, _| Some((vec![Resource::Check(checks::check(table)?)], Filling::default()));
    for (key, parse) in [("exports", export), ("files", files), ("keepalived", keepalived), ("checks", check)] {
        for table in root.list(key).iter().filter_map(Item::table) {
            let select = selectable.selector(&table);
            let Some((resources, filling)) = parse(&table, sources) else { continue };
            selected += resources.len() * (select.pools.len() + select.tags.len() + select.nodes.len());
            let excess = if entries.len() + resources.len() > MAX_ENTRIES {
                Some((format!("a fleet can have {MAX_ENTRIES} files, checks and exports at most"), "use a template"))
            } else {
                let why = || format!("the files of a fleet can name {MAX_SELECTED} pools, tags and nodes in all");
                (selected > MAX_SELECTED).then(|| (why(), "give these nodes one tag, and select that"))
            };
            if let Some((why, help)) = excess {
                table.item().reject(why, help);
                // They are not read, but they are no unknown keys.
                ["files", "keepalived", "checks"].into_iter().for_each(|key| _ = root.get(key));
                return Vec::new();
            }
            let reach = Rc::new(selectable.reach(&select));
            for resource in resources {
                let place = place(&resource);
                match by_place.get_mut(&place) {
                    Some(earlier) if earlier.meets(&reach) => {
                        let why = format!("an earlier entry already gives {place} to some of these nodes");
                        table.item().reject(why, "select other nodes in one of the two entries, or use one template");
                        break;
                    }
                    Some(earlier) => Rc::make_mut(earlier).add(&reach),
                    None => drop(by_place.insert(place, reach.clone())),
                }
                let Filling { template, secret } = filling.clone();
                entries.push(Entry { select: select.clone(), resource, template, secret });
            }
        }
    }
    entries
}

/// What a resource occupies on a node.
fn place(resource: &Resource) -> ResourceKey {
    match resource {
        Resource::Keepalived(_) => format!("file:{KEEPALIVED_CONFIG}"),
        other => other.key(),
    }
}
