//! What the README and `docs/` name is there: keys, pages, headings, source files, commands, flags and messages.

mod fleets;
mod page;

use std::collections::BTreeMap;
use std::process::Command;

use muster_tests::{Build, repository, run};

use self::page::Page;

#[track_caller]
fn assert_none(faults: &[String]) {
    assert!(faults.is_empty(), "\n{}", faults.join("\n"));
}

fn dead_links(page: &Page) -> Vec<String> {
    let leads_somewhere = |link: &str| {
        let (file, anchor) = link.split_once('#').map_or((link, None), |(file, anchor)| (file, Some(anchor)));
        let target = page.path.with_file_name(file);
        let anchors = || if file.is_empty() { page.anchors() } else { Page::read(target.to_str().unwrap()).anchors() };
        repository().join(&target).exists() && anchor.is_none_or(|anchor| anchors().iter().any(|has| has == anchor))
    };
    let dead = page.links().into_iter().filter(|link| !leads_somewhere(link));
    dead.map(|link| format!("{}: {link}", page.path.display())).collect()
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let sample = "## `A` b, c\n## `A` b, c\n[1](#a-b-c) [2](#a-b-c-1) [3](../README.md#limits) `[4](code)`
        [5](#d) ![6](gone.png) [7](guide.md#gone)";
    let found = dead_links(&Page::parse("docs/a.md", sample));
    assert_eq!(found, ["docs/a.md: #d", "docs/a.md: gone.png", "docs/a.md: guide.md#gone"]);

    assert_none(&Vec::from_iter(Page::all().iter().flat_map(dead_links)));
}

#[test]
fn the_readme_lists_every_page() {
    let listed = Page::read("README.md").links();
    let pages = Vec::from_iter(Page::all().iter().skip(1).map(|page| page.path.display().to_string()));
    assert!(pages.iter().any(|page| page == "docs/guide.md"));
    assert_none(&Vec::from_iter(pages.into_iter().filter(|page| !listed.contains(page))));
}

#[test]
fn every_source_file_that_is_named_exists() {
    let pages = Page::all();
    let is_ours = |word: &&str| {
        ["agent/", "coordinator/", "shared/", "tests/", "scripts/"].iter().any(|top| word.starts_with(*top))
            && !word.contains(['{', '*'])
    };
    let named = Vec::from_iter(pages.iter().flat_map(Page::spans).flat_map(str::split_whitespace).filter(is_ours));
    assert!(named.contains(&"scripts/test"));
    assert_none(&Vec::from_iter(named.into_iter().filter(|path| !repository().join(path).exists()).map(String::from)));
}

/// The `--help` of each command that has been asked, by its words.
#[derive(Default)]
struct Helps(BTreeMap<Vec<String>, String>);

impl Helps {
    fn of(&mut self, command: &[String]) -> String {
        let ask = || {
            let build = Build::current();
            let mut program =
                if command[0] == "muster" { Command::new(build.coordinator()) } else { Command::new(build.agent()) };
            run(program.args(&command[1..]).arg("--help")).ok()
        };
        self.0.entry(command.to_vec()).or_insert_with(ask).clone()
    }

    /// The first subcommand or flag that the program lacks. `None` also if the line runs neither program.
    fn unknown_in(&mut self, line: &str) -> Option<String> {
        let mut words = line.split_whitespace().skip_while(|word| ["$", "sudo"].contains(word));
        let mut command = vec![words.next().filter(|word| ["muster", "muster-agent"].contains(word))?.to_owned()];
        for word in words.map(|word| word.trim_matches(['[', ']', '.', '\\', ')'])) {
            let help = self.of(&command);
            if word.starts_with("--") {
                if !help.split([' ', '\n', ',']).any(|known| known == word) {
                    return Some(word.to_owned());
                }
            } else if help.contains("\nCommands:") {
                if !word.starts_with(|c: char| c.is_ascii_lowercase()) {
                    break;
                } else if !help.contains(&format!("\n  {word} ")) {
                    return Some(word.to_owned());
                }
                command.push(word.to_owned());
            }
        }
        None
    }
}

#[test]
fn every_command_and_flag_is_in_the_help() {
    let mut helps = Helps::default();
    assert_eq!(helps.unknown_in("sudo muster node remove NAME [--keep-files]"), None);
    assert_eq!(helps.unknown_in("muster node delete NAME").as_deref(), Some("delete"));
    assert_eq!(helps.unknown_in("muster-agent install --joint").as_deref(), Some("--joint"));

    let mut faults = Vec::new();
    for page in Page::all() {
        let scripts = page.blocks.iter().filter(|block| ["sh", "console"].contains(&block.language.as_str()));
        let lines = scripts.flat_map(|block| block.text.lines()).chain(page.spans());
        for command in lines.flat_map(|line| line.split('#').next().unwrap().split(['|', ';', '(', '>', '\''])) {
            faults
                .extend(helps.unknown_in(command).map(|word| format!("{}: {word} in {command}", page.path.display())));
        }
    }
    assert_none(&faults);
}

#[test]
fn troubleshooting_quotes_messages_that_the_programs_have() {
    let mut find = Command::new("find");
    find.args([
        "agent/src",
        "coordinator/src",
        "shared/src",
        "-type",
        "f",
        "(",
        "-name",
        "*.rs",
        "-o",
        "-name",
        "*.sh",
    ]);
    find.args([")", "!", "-path", "*/tests*", "-exec", "cat", "{}", "+"]);
    let sources = run(find.current_dir(repository())).ok();
    // A string that is broken over lines.
    let sources: String = sources.split("\\\n").map(str::trim_start).collect();

    // A message begins its row, and has `…` for each part that varies.
    let page = Page::read("docs/troubleshooting.md");
    let symptoms = page.prose.lines().skip_while(|line| !line.starts_with("## "));
    let cells = symptoms.filter_map(|row| row.strip_prefix("| ")?.split(" | ").next());
    let messages = Vec::from_iter(cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)));
    assert!(!messages.is_empty());
    let is_real = |message: &str| message.split('…').all(|part| sources.contains(part.trim()));
    assert_none(&Vec::from_iter(messages.into_iter().filter(|message| !is_real(message)).map(String::from)));
}
