//! Completions in real shells, and man pages in the real `man`.

use std::fs;
use std::process::Command;

use muster_tests::{Build, repository, run, run_with_input};

use super::on_terminal;

/// What is typed before Tab, and what stands there afterwards.
const COMPLETED: [(&str, &str); 10] = [
    ("muster roll", "muster roll"),
    ("muster node dra", "muster node drain"),
    ("muster join-token create --us", "muster join-token create --uses"),
    ("muster apply --wait on", "muster apply --wait online"),
    ("muster apply --plan sav", "muster apply --plan saved.json"),
    ("muster nodes --pool sav", "muster nodes --pool sav"),
    ("muster check sav", "muster check saved.json"),
    ("muster completions z", "muster completions zsh"),
    ("muster-agent export rep", "muster-agent export replace"),
    ("muster-agent install --def", "muster-agent install --defer-join"),
];

fn muster(arguments: &[&str]) -> String {
    run(Command::new(Build::current().coordinator()).args(arguments)).ok()
}

fn home_with_scripts(shell: &str) -> tempfile::TempDir {
    let home = tempfile::tempdir().unwrap();
    fs::write(home.path().join("_muster"), muster(&["completions", shell])).unwrap();
    fs::write(home.path().join("_muster-agent"), muster(&["completions", shell, "--agent"])).unwrap();
    fs::write(home.path().join("saved.json"), "").unwrap();
    home
}

#[test]
fn tab_completes_both_programs_in_bash_and_zsh() {
    for (shell, start, load) in [
        ("bash", "bash --norc -i", ". ./_muster; . ./_muster-agent"),
        ("zsh", "zsh -f -i", "fpath=($PWD $fpath); autoload -U compinit; compinit -u -D; setopt no_auto_list"),
    ] {
        let home = home_with_scripts(shell);
        let stand_ins = "muster() { echo muster $* >>ran; }; muster-agent() { echo muster-agent $* >>ran; }";
        let lines: String = COMPLETED.iter().map(|(typed, _)| format!("{typed}\t\n")).collect();
        let mut terminal = on_terminal(start);
        terminal.current_dir(&home).env("HOME", home.path());
        let screen = run_with_input(&mut terminal, format!("{load}; {stand_ins}\n{lines}exit\n")).ok();
        let ran = fs::read_to_string(home.path().join("ran")).unwrap_or_default();
        assert_eq!(Vec::from_iter(ran.lines()), COMPLETED.map(|(_, whole)| whole), "{shell}:\n{screen}");
    }
}

#[test]
fn fish_offers_the_same() {
    let home = home_with_scripts("fish");
    let typed = COMPLETED[1..].iter().map(|(typed, _)| *typed);
    let typed = typed.chain(["muster node show sav", "muster restore sav", "muster serve --etcd-ca-file sav"]);
    let asks = typed.map(|typed| format!("; echo (complete -C '{typed}' | cut -f1)"));
    let script = format!("source _muster; source _muster-agent{}", asks.collect::<String>());
    let offered = run(Command::new("fish").args(["-N", "-c", &script]).current_dir(&home).env("HOME", home.path()));
    assert_eq!(
        offered.ok(),
        "drain\n--uses\nonline\nsaved.json\n\nsaved.json\nzsh\nreplace\n--defer-join\n\nsaved.json\nsaved.json"
    );
}

#[test]
fn each_command_has_a_page_that_man_shows_without_a_warning() {
    let directory = tempfile::tempdir().unwrap();
    let pages = directory.path().join("man1");
    let written: Vec<String> = serde_json::from_str(&muster(&["man", pages.to_str().unwrap(), "--json"])).unwrap();
    assert_eq!(written.len(), fs::read_dir(&pages).unwrap().count());
    // One run for all pages, since `man` takes a while to start.
    let all = run(Command::new("groff").args(["-man", "-Tutf8", "-k", "-ww", "-z"]).args(&written));
    assert_eq!((all.code, all.stderr.as_str()), (Some(0), ""));

    for (page, says) in [
        ("muster", &["muster-join-token(1)", "EXIT STATUS", "NO_COLOR", "MUSTER_STATE_DIR"][..]),
        ("muster-join-token-create", &["muster join-token create [OPTIONS] --pool <POOL>", "--ttl <DURATION>"]),
        ("muster-agent", &["muster-agent-install(1)", "MUSTER_JOIN", "MUSTER_LOG_FORMAT"]),
        ("muster-agent-install", &["--defer-join", "--root <DIR>"]),
    ] {
        let mut man = Command::new("man");
        let shown = run(man.args(["--warnings", page]).env("MANPATH", directory.path()).env("MANWIDTH", "200"));
        says.iter().for_each(|text| _ = shown.says(text));
        assert_eq!((shown.code, shown.stderr.as_str()), (Some(0), ""), "{page}");
    }
}

#[test]
fn the_manual_lists_every_command() {
    let manual = fs::read_to_string(repository().join("docs/commands.md")).unwrap();
    let first_cells = manual.lines().filter_map(|line| line.strip_prefix("| `")?.split(" | ").next());
    let entries = Vec::from_iter(first_cells.flat_map(|cell| cell.split('`')).map(|entry| entry.replace("\\|", " ")));
    let commands = |help: String| -> Vec<String> {
        let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
        listed
            .filter_map(|line| line.split_whitespace().next())
            .filter(|word| *word != "help")
            .map(Into::into)
            .collect()
    };
    let all = commands(muster(&["--help"]));
    assert!(all.contains(&"apply".to_owned()), "{all:?}");
    for command in all {
        let own = entries.iter().filter(|entry| entry.split(' ').next() == Some(command.as_str()));
        let words = Vec::from_iter(own.flat_map(|entry| entry.split(' ')));
        for word in commands(muster(&[&command, "--help"])).iter().chain([&command]) {
            assert!(words.contains(&word.as_str()), "docs/commands.md lacks `{word}` of `muster {command}`");
        }
    }
}
