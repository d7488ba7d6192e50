//! The manual states each limit as it is, and past each the refusal names it.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use muster_shared::{blob, diff, exports, wire};
use tempfile::TempDir;

use super::*;
use crate::fleet::{Fleet, load};
use crate::plan::{collect, template};

#[test]
fn the_manual_has_each_limit_with_its_true_value() {
    let limits = [
        ("The fleet file", MAX_FLEET_FILE as usize),
        ("Nesting of `vars`", MAX_NESTING),
        ("A duration", MAX_DURATION.as_secs() as usize),
        ("Pools", MAX_POOLS),
        ("Machines", MAX_MACHINES),
        ("VIPs", MAX_VIPS),
        ("Addresses of one VIP", MAX_VIP_ADDRESSES),
        ("Webhooks", MAX_WEBHOOKS),
        ("Files, checks and exports", MAX_ENTRIES),
        ("Names in their `pools`, `tags` and `nodes`", MAX_SELECTED),
        ("Services and sysctls", MAX_SETTINGS),
        ("Entries of one other kind", MAX_LISTED),
        ("One file", blob::MAX_BLOB as usize),
        ("A file whose diff is shown", diff::MAX_INPUT as usize),
        ("Files and directories in one `source`", MAX_IN_SOURCE),
        ("Depth of a `source`", MAX_SOURCE_DEPTH),
        ("One template", MAX_TEMPLATE as usize),
        ("Templates", MAX_TEMPLATES),
        ("All templates together", MAX_TEMPLATE_BYTES),
        ("A chain of operators or `elif`", template::guard::MAX_CHAIN),
        ("The output of a template", template::MAX_OUTPUT),
        ("Steps of a template", template::MAX_STEPS as usize),
        ("A secret", crate::world::MAX_SECRET),
        ("Resources from the fleet file", MAX_OF_A_NODE),
        ("Resources in all", wire::MAX_RESOURCES),
        ("Bytes in one `[[collect]]`", collect::MOST_BYTES),
        ("Exported records", exports::MAX_RECORDS),
        ("All its records together", exports::MAX_SET),
        ("The kind of a record", exports::MAX_KIND),
        ("The name of a record", exports::MAX_NAME),
        ("The value of a record", exports::MAX_VALUE),
        ("A frame", wire::MAX_FRAME),
        ("The first frame of a stream", wire::MAX_FIRST_FRAME),
        ("A request, a plan file or an agent binary", crate::api::MAX_REQUEST),
    ];
    let rows = include_str!("../../../../docs/limits.md").lines().filter_map(|line| line.strip_prefix("| "));
    let stated = rows.filter(|row| !row.starts_with("What |")).map(|row| {
        let cells: Vec<_> = row.split(" | ").collect();
        let (number, unit) = cells[1].split_once(' ').unwrap_or((cells[1], "bytes"));
        let units = [("bytes", 1), ("KiB", 1 << 10), ("MiB", 1 << 20), ("GiB", 1 << 30), ("days", 86_400)];
        let (_, scale) = units.into_iter().find(|(name, _)| *name == unit).unwrap();
        (cells[0], number.replace(',', "").parse::<usize>().unwrap() * scale)
    });
    assert_eq!(stated.collect::<Vec<_>>(), limits);
}

struct Desk(TempDir);

impl Desk {
    fn new() -> Self {
        let desk = Self(tempfile::tempdir().unwrap());
        desk.write("key", "-----BEGIN OPENSSH PRIVATE KEY-----");
        desk
    }

    fn path(&self, name: impl AsRef<Path>) -> std::path::PathBuf {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    fn write(&self, name: &str, content: &str) {
        fs::write(self.path(name), content).unwrap();
    }

    fn load(&self, rest: &str) -> Result<Fleet, String> {
        self.write("fleet.toml", &format!("name = 'x'\n{rest}"));
        load(&self.path("fleet.toml")).map(|bundle| bundle.fleet).map_err(|error| error.to_string())
    }

    #[track_caller]
    fn refuses(&self, rest: &str, cause: &str) {
        let error = self.load(rest).map(drop).expect_err(cause);
        assert!(error.contains(cause) && error.len() < 20_000, "{cause}:\n{error:.3000}");
    }
}

fn each(count: usize, line: impl Fn(usize) -> String) -> String {
    (0..count).map(line).collect()
}

fn file(how: &str, name: &str) -> String {
    format!("[[files]]\npath = '/a'\n{how} = '{name}'\n")
}

#[test]
fn a_list_is_taken_up_to_its_limit_and_no_further() {
    const CLOUD: &str = "[providers.c]\nkind = 'hetzner'\ntoken = { secret = 't' }\n";
    let cloud_pool =
        |name, size| format!("[pools.{name}]\nprovider = 'c'\nsize = {size}\ntype = 't'\nimage = 'i'\nzones = ['a']\n");
    let vip = |n| format!("[vips.v{n}]\npool = 'p'\naddress = 'fd00::1:{n}'\n");
    let sysctl =
        |n: usize| format!("{}values.net.k{n} = 1\n", if n.is_multiple_of(1000) { "[[sysctls]]\n" } else { "" });
    let addresses = |count| each(count, |n| format!("'fd00::1:{n}',"));
    type OfSize<'a> = &'a dyn Fn(usize) -> String;
    let cases: [(usize, OfSize<'_>, &str); 9] = [
        (MAX_POOLS, &|count| each(count, |n| format!("[pools.p{n}]\n")), "1000 pools at most"),
        (MAX_MACHINES, &|count| [CLOUD, &cloud_pool("a", 9), &cloud_pool("b", count - 9)].concat(), "100000 machines"),
        (MAX_VIPS, &|count| format!("[pools.p]\n{}", each(count, vip)), "255 VIPs at most"),
        (
            MAX_VIP_ADDRESSES,
            &|count| format!("[pools.p]\n[vips.v]\npool = 'p'\naddress = [{}]", addresses(count)),
            "can have 20",
        ),
        (MAX_NESTING, &|count| format!("vars{} = 1", ".a".repeat(count)), "nested 32 deep"),
        (MAX_SETTINGS, &|count| each(count, sysctl), "5000 services and sysctls"),
        (MAX_LISTED, &|count| "[[firewall]]\nport = 1\n".repeat(count), "from 1 to 1000"),
        (MAX_LISTED, &|count| "[[collect]]\ndirectory = '/a'\n".repeat(count), "from 1 to 1000"),
        (MAX_DURATION.as_secs() as usize, &|count| format!("rollout.soak = '{count}s'"), "to 30days"),
    ];
    let desk = Desk::new();
    for (limit, text, cause) in cases {
        assert_eq!(desk.load(&text(limit)).err(), None, "{cause}");
        desk.refuses(&text(limit + 1), cause);
    }
    let rack = "[providers.r]\nkind = 'static'\nbootstrap_key = 'key'\n[pools.a]\nprovider = 'r'\nmachines = ";
    desk.refuses(&format!("{rack}[{}]", "1,".repeat(MAX_MACHINES + 1)), "100000 machines");
}

#[test]
fn what_has_no_end_is_refused_and_never_waited_for() {
    let desk = Desk::new();
    nix::unistd::mkfifo(&desk.path("pipe"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    symlink("knot", desk.path("knot")).unwrap();
    symlink("..", desk.path("tree/inner/up")).unwrap();
    fs::File::create(desk.path("sparse")).unwrap().set_len(blob::MAX_BLOB + 1).unwrap();
    desk.write("includer", "{% include 'pipe' %}");
    for (name, cause) in [("pipe", "nothing was written"), ("/dev/zero", "larger than 16.0 MiB"), ("knot", "symbolic")]
    {
        let error = load(&desk.path(name)).err().unwrap().to_string();
        assert!(error.contains(cause), "{error}");
    }
    for (how, name, cause) in [
        ("source", "pipe", "neither a file nor a directory"),
        ("source", "knot", "symbolic links"),
        ("source", "tree", "tree/inner/up: it is a symbolic link to a directory that holds it"),
        ("source", "sparse", "larger than 16.0 GiB"),
        ("template", "pipe", "nothing was written"),
        ("template", "includer", "nothing was written"),
        ("template", "sparse", "larger than 1.0 MiB"),
    ] {
        desk.refuses(&file(how, name), cause);
    }
    desk.refuses("[providers.r]\nkind = 'static'\nbootstrap_key = '/dev/zero'", "larger than 256.0 KiB");
}

#[test]
fn a_source_is_bounded_in_depth_and_in_what_its_links_multiply() {
    let desk = Desk::new();
    desk.write(&format!("deep/{}f", "d/".repeat(MAX_SOURCE_DEPTH)), "");
    assert_eq!(desk.load(&file("source", "deep/d")).unwrap().entries.len(), 1);
    desk.refuses(&file("source", "deep"), "64 directories deep");

    // 2^30 empty directories.
    for level in 0..30 {
        for link in ["a", "b"] {
            symlink(format!("../{}", level + 1), desk.path(format!("fan/{level}/{link}"))).unwrap();
        }
    }
    fs::create_dir(desk.path("fan/30")).unwrap();
    desk.refuses(&file("source", "fan/0"), "20000 files and directories");
}

#[test]
fn the_files_of_one_node_are_counted_apart_from_those_of_the_fleet() {
    let desk = Desk::new();
    (0..1000).for_each(|n| desk.write(&format!("tree/{n}"), ""));
    let trees = |count, select: &dyn Fn(usize) -> String| {
        each(count, |n| format!("[[files]]\npath = '/{n}'\nsource = 'tree'\n{}\n", select(n)))
    };
    let fleet = desk.load(&trees(21, &|n| format!("nodes = ['n{}']", n.saturating_sub(18)))).unwrap();
    assert_eq!((fleet.entries.len(), fleet.heaviest()), (21_000, MAX_OF_A_NODE));
    let twice = trees(2, &|n| ["pools = 'p'\ntags = 'a'", "pools = 'q'"][n].to_owned());
    let stored =
        serde_json::to_string(&desk.load(&format!("pools = {{ p.tags = 'a', q = {{}} }}\n{twice}")).unwrap()).unwrap();
    assert!(!stored.contains("heaviest"));
    assert_eq!(serde_json::from_str::<Fleet>(&stored).unwrap().heaviest(), 1000);
    let tagged = "pools.p.tags = ['a']\nnodes.n.tags = ['b']\n";
    let both = trees(20, &|n| format!("tags = ['{}']", ["a", "b"][n % 2]));
    desk.refuses(&format!("{tagged}{both}"), "one node could get 20000 files and other resources, and can have 19000");

    desk.refuses(&trees(1, &|_| format!("nodes = [{}]", each(2001, |n| format!("'n{n}',")))), "2000000 pools, tags");
    desk.refuses(&trees(201, &|n| format!("nodes = ['n{n}']")), "200000 files, checks and exports");
}

#[test]
fn templates_are_bounded_in_number_and_in_size() {
    let desk = Desk::new();
    desk.write("parts/empty", "");
    desk.write("parts/large", &"x".repeat(MAX_TEMPLATE as usize));
    for (part, count) in [("empty", MAX_TEMPLATES), ("large", 64)] {
        let (first, links) = (desk.path(format!("parts/{part}")), desk.path("links/all"));
        (0..count).for_each(|n| fs::hard_link(&first, links.with_file_name(format!("{part}{n}"))).unwrap());
        desk.write("links/all", &each(count, |n| format!("{{% include '{part}{n}' %}}\n")));
        desk.refuses(&file("template", "links/all"), "20000 templates, of 64.0 MiB together");
    }
}

#[test]
fn deep_nesting_and_bombs_are_refused_with_the_cause() {
    let desk = Desk::new();
    for deep in [format!("vars.a = {}", "[".repeat(50_000)), format!("[vars{}]", ".a".repeat(50_000))] {
        desk.refuses(&deep, "recursion");
    }
    for (deep, cause) in
        [("{% if a %}".repeat(5000), "recursion"), (format!("{{{{ a{} }}}}", ".a".repeat(50_000)), "chains")]
    {
        desk.write("deep.j2", &deep);
        desk.refuses(&file("template", "deep.j2"), cause);
    }
    let bomb = each(12, |n| format!("a{}: &a{0} [{}]\n", n + 1, format!("*a{n},").repeat(9)));
    for yaml in ["- ".repeat(30_000), format!("a: {}", "[".repeat(30_000)), format!("a0: &a0 lol\n{bomb}")] {
        desk.write("clouds.yaml", &yaml);
        desk.refuses("[providers.c]\nkind = 'ibm'\ncredentials = 'clouds.yaml'", "nests too deeply");
    }
}

#[test]
fn a_flood_of_mistakes_gives_the_first_few_and_a_count() {
    Desk::new().refuses(&format!("pools.p.tags = [{}]", "1, ".repeat(30_000)), "... and 29980 more");
}
