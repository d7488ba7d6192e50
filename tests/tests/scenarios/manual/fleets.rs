//! Each `toml` block is a fleet file, or whole tables of one, and passes `muster check` with no warning.
//!
//! A block's text is never changed. One with no `name` is completed with the tables that pages take for granted.

use std::fs;
use std::process::Command;

use muster_tests::{Build, run};

use super::assert_none;
use super::page::Page;

const POOLS: [(&str, &str); 4] = [("[pools.lb]", ""), ("[pools.web]", ""), ("[pools.db]", ""), ("[pools.control]", "")];
/// For the pages on clouds.
const CLOUD: [(&str, &str); 2] = [
    ("[providers.cloud]", "kind = 'hetzner'\ntoken = { secret = 'hetzner' }"),
    ("[pools.lb]", "provider = 'cloud'\nsize = 2\ntype = 'cx22'\nimage = 'debian-12'\nzone = 'fsn1'\nssh_keys = 'ops'"),
];
/// For a block that shows only its services.
const VIP: (&str, &str) = ("[vips.front]", "pool = 'lb'\naddress = '192.0.2.100/24'");
/// The keys that name a file beside the fleet file, and what stands in for it.
const FILES: [(&str, &str); 3] = [("source", "text"), ("template", "text"), ("bootstrap_key", "PRIVATE KEY-----")];

fn complete(page: &Page, block: &str) -> String {
    let has = |start: &str| block.lines().any(|line| line.starts_with(start));
    if block.lines().take_while(|line| !line.starts_with('[')).any(|line| line.starts_with("name =")) {
        return block.to_owned();
    }
    let granted: &[(&str, &str)] = if page.path.starts_with("docs/clouds") { &CLOUD } else { &POOLS };
    let missing = granted.iter().copied().chain(has("[vips.front.").then_some(VIP)).filter(|(header, _)| !has(header));
    missing.fold(format!("name = 'manual'\n{block}"), |fleet, (header, keys)| format!("{fleet}\n{header}\n{keys}\n"))
}

fn check(fleet: &str) -> Option<String> {
    let directory = tempfile::tempdir().unwrap();
    for (key, content) in FILES {
        let start = format!("{key} = \"");
        for (name, _) in fleet.lines().filter_map(|line| line.strip_prefix(start.as_str())?.split_once('"')) {
            assert!(!name.starts_with(['/', '~']) && !name.contains(".."), "{name} is not beside the fleet file");
            let path = directory.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content).unwrap();
        }
    }
    fs::write(directory.path().join("fleet.toml"), fleet).unwrap();
    let ran = run(Command::new(Build::current().coordinator()).arg("check").current_dir(directory.path()));
    (!ran.succeeded() || !ran.stderr.is_empty()).then(|| ran.to_string())
}

fn faults(pages: &[Page]) -> Vec<String> {
    let (mut checked, mut faults) = (0, Vec::new());
    for page in pages {
        for block in page.blocks.iter().filter(|block| block.language == "toml") {
            checked += 1;
            let fault = check(&complete(page, &block.text));
            faults.extend(fault.map(|fault| format!("{}:{}: {fault}", page.path.display(), block.line)));
        }
    }
    faults.extend((checked == 0).then(|| "there is no toml block".to_owned()));
    faults
}

#[test]
fn every_fleet_file_passes_muster_check() {
    assert_none(&faults(&Page::all()));
}

#[test]
fn a_broken_block_is_found_and_so_is_a_manual_with_none() {
    let of = |text: &str| faults(&[Page::parse("docs/a.md", text)]).concat();
    assert_eq!(of("```toml\n[[services]]\npools = ['web']\nname = 'a'\n```"), "");
    for (block, cause) in [
        ("[pools.web]\nhostnme = 'a'", "hostnme"),
        ("[pools.web", "error"),
        ("multicast = true", "multicast"),
        ("[[services]]\ntags = ['unknown']\nname = 'a'", "warning"),
        ("name = 'whole'\n[[services]]\npools = ['web']\nname = 'a'", "there is no pool web"),
    ] {
        let fault = of(&format!("# A\n```toml\n{block}\n```"));
        assert!(fault.starts_with("docs/a.md:2:") && fault.contains(cause), "{block}\n{fault}");
    }
    assert_eq!(of("```sh\nmuster check\n```"), "there is no toml block");
}
