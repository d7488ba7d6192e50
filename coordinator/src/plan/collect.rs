//! `[[collect]]`: one file for each exported record.

use std::sync::Arc;

use muster_shared::blob::{Blob, Hash};
use muster_shared::desired::{FileSpec, Resource};
use muster_shared::exports::Record;
use muster_shared::text::percent_encoded;

use super::exports::{Found, Index, LeftOut};
use super::resources::Prepared;
use crate::fleet::limits::MAX_OF_A_NODE;
use crate::fleet::{Collect, Fleet};

pub const MOST_BYTES: usize = 64 << 20;
const LONGEST_NAME: usize = 200;

#[derive(Debug)]
pub struct Collected {
    pub files: Vec<(Arc<Prepared>, Arc<[u8]>)>,
    pub left_out: Arc<[LeftOut]>,
}

pub fn collect(entry: &Collect, fleet: &Fleet, exports: &Index) -> Collected {
    let room = MAX_OF_A_NODE.saturating_sub(fleet.heaviest()) / fleet.collects.len().max(1);
    let (found, surplus) = ration(exports.find(&entry.from, Some(fleet)), room);
    let files = found.iter().filter_map(|found| {
        let (name, value) = (file_name(found.publisher.name.as_str(), found.record()), found.record().value.as_bytes());
        let path = format!("{}/{name}{}", entry.like.path, entry.suffix).parse().ok()?;
        Some((
            Prepared::new(Resource::File(FileSpec { path, content: Blob::of(value), ..entry.like.clone() })),
            value.into(),
        ))
    });
    let why = format!("{} is full, and this node has the most in it", entry.like.path);
    Collected {
        files: files.collect(),
        left_out: surplus.into_iter().map(|found| LeftOut { found, why: why.clone() }).collect(),
    }
}

/// Splits off what does not fit, and takes that from the nodes which have the most.
fn ration(found: Vec<Found>, most_files: usize) -> (Vec<Found>, Vec<Found>) {
    if found.len() <= most_files && found.iter().map(Found::size).sum::<usize>() <= MOST_BYTES {
        return (found, Vec::new());
    }
    let mut ranked = Vec::new();
    for of_node in found.chunk_by(|a, b| a.publisher.id == b.publisher.id) {
        let mut load = 0;
        for found in of_node {
            load += found.size().max(MOST_BYTES / most_files.max(1));
            ranked.push((load, found.clone()));
        }
    }
    ranked.sort_by_key(|(load, _)| *load);
    let (mut files, mut bytes) = (0, 0);
    ranked.into_iter().map(|(_, found)| found).partition(|found| {
        (files, bytes) = (files + 1, bytes + found.size());
        files <= most_files && bytes <= MOST_BYTES
    })
}

/// `NODE_KIND_NAME`. Neither of the first two parts holds a `_`, and only a name that was shortened holds a `~`.
fn file_name(node: &str, record: &Record) -> String {
    let name = format!("{node}_{}_{}", percent_encoded(&record.kind, b".-"), percent_encoded(&record.name, b".-_"));
    match name.len() > LONGEST_NAME {
        true => format!("{}~{:.32}", &name[..LONGEST_NAME - 33], Hash::of(name.as_bytes())),
        false => name,
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use muster_shared::names::NodePath;

    use super::*;

    fn name(kind: &str, name: &str) -> String {
        file_name("web-1", &Record { kind: kind.into(), name: name.into(), value: String::new() })
    }

    #[test]
    fn every_record_has_a_file_name_of_its_own_that_stays_in_the_directory() {
        assert_eq!(name("ssh-host-key", "ed25519"), "web-1_ssh-host-key_ed25519");
        assert_eq!(name("a_b", "../x y_z.conf"), "web-1_a%5Fb_..%2Fx%20y_z.conf");

        let long = "ü".repeat(250);
        let pieces = ["", "a", "_", "/", "..", "%", "%2F", "~", "\n", "\0", &long];
        let texts: BTreeSet<_> = pieces.iter().flat_map(|a| pieces.map(|b| format!("{a}{b}"))).collect();
        let names: BTreeSet<_> = texts.iter().flat_map(|text| pieces.map(|kind| name(kind, text))).collect();
        assert_eq!(names.len(), texts.len() * pieces.len());
        for name in names {
            assert!(
                name.len() <= LONGEST_NAME && !name.contains('/') && format!("/d/{name}").parse::<NodePath>().is_ok(),
                "{name}"
            );
        }
    }
}
