//! `muster man`: a page for each command of both programs.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::{Command, CommandFactory};
use clap_mangen::Man;
use clap_mangen::roff::{Roff, bold, roman};
use muster_shared::agent_arguments;

use super::arguments::Arguments;
use super::output::{counted, say, show};

const VERSION: &str = env!("CARGO_PKG_VERSION");

type Terms = &'static [(&'static str, &'static str)];

/// What a program's first page says beyond its arguments.
struct Program {
    variables: Terms,
    files: Terms,
    statuses: Terms,
    other: &'static str,
}

const LOG: (&str, &str) = ("MUSTER_LOG", "How much is logged: a level like debug, or levels like info,quinn=trace");
const LOG_FORMAT: (&str, &str) =
    ("MUSTER_LOG_FORMAT", "text, json or journal. The default is the journal under systemd, and else text");

const MUSTER: Program = Program {
    variables: &[
        ("MUSTER_SERVER", "The URL of a coordinator to reach over the network, in place of the socket"),
        ("MUSTER_TOKEN", "The API token for that coordinator"),
        ("MUSTER_CA_FILE", "A PEM file with the authority of its certificate"),
        LOG,
        LOG_FORMAT,
        ("NO_COLOR", "If it is set and not empty, nothing is coloured"),
    ],
    files: &[
        ("/var/lib/muster", "The coordinator's state"),
        ("/run/muster/admin.sock", "Where commands reach the coordinator; open to the group muster"),
        ("/etc/default/muster", "Variables for the coordinator's service"),
    ],
    statuses: &[
        ("0", "Done"),
        ("1", "Failed or timed out"),
        ("2", "Wrong usage, or an invalid fleet file"),
        ("3", "plan --exit-code found changes"),
    ],
    other: "muster-agent",
};

const AGENT: Program = Program {
    variables: &[("MUSTER_JOIN", "The join token for install and run"), LOG, LOG_FORMAT],
    files: &[("/var/lib/muster-agent", "The node's key, its desired state, and the originals of managed files")],
    statuses: &[
        ("0", "Done"),
        ("1", "Failed or timed out"),
        ("2", "Wrong usage"),
        ("78", "run has no token, or its token was refused for good"),
    ],
    other: "muster",
};

pub fn write(directory: &Path, json: bool) -> Result<()> {
    let mut written = Vec::new();
    for (command, program) in [(Arguments::command(), MUSTER), (agent_arguments::Arguments::command(), AGENT)] {
        let mut command = command.version(VERSION).disable_help_subcommand(true);
        command.build();
        fs::create_dir_all(directory)
            .and_then(|()| write_all(directory, &command, Some(&program), program.other, &mut written))
            .with_context(|| format!("cannot write man pages to {}", directory.display()))?;
    }
    show(json, &written, |all| say(format!("Wrote {} to {}.", counted(all.len(), "page"), directory.display())))
}

fn write_all(
    directory: &Path,
    command: &Command,
    program: Option<&Program>,
    see_also: &str,
    written: &mut Vec<PathBuf>,
) -> io::Result<()> {
    let name = command.get_display_name().unwrap_or(command.get_name());
    let path = directory.join(format!("{name}.1"));
    fs::write(&path, page(command, name, program, see_also)?)?;
    written.push(path);
    command.get_subcommands().try_for_each(|inner| write_all(directory, inner, None, name, written))
}

fn page(command: &Command, name: &str, program: Option<&Program>, see_also: &str) -> io::Result<Vec<u8>> {
    // clap_mangen's own synopsis leaves out the values that flags take.
    let usage = command.clone().render_usage().to_string();
    let command = command.clone().override_usage(usage.trim_start_matches("Usage:").trim().to_owned());
    // With no date, a package can be built again bit for bit. An empty field needs its quotes.
    let man = Man::new(command.clone()).title(name.to_uppercase()).date("\"\"");
    let man = man.source(format!("Muster {VERSION}")).manual("Muster Manual");
    let mut page = Vec::new();
    man.render_title(&mut page)?;
    man.render_name_section(&mut page)?;
    man.render_synopsis_section(&mut page)?;
    man.render_description_section(&mut page)?;
    man.render_options_section(&mut page)?;
    if command.has_subcommands() {
        man.render_subcommands_section(&mut page)?;
    }

    let owned = |terms: Terms| terms.iter().map(|(term, meaning)| (term.to_string(), meaning.to_string()));
    let of_flags = command.get_arguments().filter_map(|flag| {
        Some((flag.get_env()?.to_string_lossy().into_owned(), format!("Stands in for --{}", flag.get_long()?)))
    });
    let mut rest = Roff::new();
    section(&mut rest, "ENVIRONMENT", of_flags.chain(program.into_iter().flat_map(|one| owned(one.variables))));
    if let Some(program) = program {
        section(&mut rest, "FILES", owned(program.files));
        section(&mut rest, "EXIT STATUS", owned(program.statuses));
    }
    rest.control("SH", ["SEE ALSO"]).text([bold(see_also), roman("(1)")]);
    rest.to_writer(&mut page).map(|()| page)
}

fn section(roff: &mut Roff, heading: &str, terms: impl Iterator<Item = (String, String)>) {
    for (at, (term, meaning)) in terms.enumerate() {
        if at == 0 {
            roff.control("SH", [heading]);
        }
        roff.control("TP", []).text([bold(term)]).text([roman(meaning)]);
    }
}
