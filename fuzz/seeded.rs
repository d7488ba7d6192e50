//! Runs a fuzz target's check as a seeded property test, on its seeds and on damaged copies of them.
//!
//! Each crate includes this file in its unit tests.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};

/// What parsers trip over. From 251 on, a byte begins a wide integer on the wire.
const AWKWARD: &[&[u8]] = &[
    b"\n",
    b"\r\n",
    b"\t",
    b" ",
    b"\0",
    b"\"",
    b"'",
    b"\\",
    b"#",
    b"{",
    b"}",
    b"/",
    b":",
    b"-",
    b"99999999999999999999",
    b"\x1b[2J",
    b"\xfb",
    b"\xfd\xff\xff\xff\xff\xff\xff\xff\x7f",
    "ü".as_bytes(),
    "\u{a0}".as_bytes(),
    "\u{2028}".as_bytes(),
    "\u{feff}".as_bytes(),
];

pub fn holds(seeds: Vec<Vec<u8>>, check: fn(&[u8]), cases: u32) {
    seeds.iter().for_each(|seed| check(seed));
    let borrowed = (select(seeds.clone()), any::<Index>(), 0..40usize)
        .prop_map(|(seed, at, length)| seed.iter().copied().skip(at.index(seed.len() + 1)).take(length).collect());
    let filling = prop_oneof![vec(any::<u8>(), 0..3), select(AWKWARD).prop_map(<[u8]>::to_vec), borrowed];
    // With no length of its own, an edit overwrites, which keeps a frame's length right.
    let edits = vec((any::<Index>(), proptest::option::of(0..8usize), filling), 1..4);
    let damaged = (select(seeds), edits).prop_map(|(mut bytes, edits)| {
        for (at, length, filling) in edits {
            let at = at.index(bytes.len() + 1);
            let end = bytes.len().min(at + length.unwrap_or(filling.len()));
            bytes.splice(at..end, filling);
        }
        bytes
    });
    let config = Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let outcome = TestRunner::new(config).run(&damaged, |bytes| {
        check(&bytes);
        Ok(())
    });
    outcome.unwrap();
}
