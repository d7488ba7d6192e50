//! `muster secret`.

use std::io::{self, BufRead, IsTerminal, Read, Write};

use anyhow::{Context, Result, bail};
use clap::Subcommand;
use muster_shared::names::Name;
use muster_shared::text;
use reqwest::Method;
use serde_json::json;

use super::Usage;
use super::client::Client;
use super::output::{self, remark, say, show};
use crate::api::secrets::{SecretSet, SecretView};
use crate::world::{MAX_SECRET, SHORTEST_MASKED};

#[derive(Subcommand)]
pub enum SecretCommand {
    /// Store the value on standard input; if the fleet uses the secret, the value is rolled out
    Set {
        /// The secret's name
        name: Name,
        /// Keep the line ending of a value that is one line of text
        #[arg(long)]
        raw: bool,
        /// Caught here so that no usage message repeats it.
        #[arg(hide = true, allow_hyphen_values = true)]
        misplaced: Vec<String>,
    },
    /// List the secrets, without their values
    List,
    /// Remove a secret that is not in use
    Remove {
        /// The secret's name
        name: Name,
    },
}

pub async fn run(client: &Client, command: SecretCommand, json: bool) -> Result<()> {
    match command {
        SecretCommand::Set { name, misplaced, .. } if !misplaced.is_empty() => bail!(Usage(format!(
            "the value comes on standard input, because others can read a command line\nnext:  muster secret set {name} < FILE"
        ))),
        SecretCommand::Set { name, raw, .. } => {
            let known = client.get::<Vec<SecretView>>(&["secrets"]).await?;
            let base_version = known.iter().find(|secret| secret.name == name).map_or(0, |secret| secret.version);
            let typed = read(&name).context("cannot read the value")?;
            let value = if raw { &typed } else { without_line_ending(&typed) };
            if value.is_empty() {
                bail!(Usage(format!("the value is empty, so nothing was set\nnext:  muster secret set {name} < FILE")));
            } else if typed.len() > MAX_SECRET {
                bail!(Usage(format!("a secret can have {} at most", text::bytes(MAX_SECRET as u64))));
            } else if value.trim_ascii().len() < SHORTEST_MASKED {
                remark(format!(
                    "warning: a value of under {SHORTEST_MASKED} bytes is not masked where a program quotes it"
                ));
            } else if value.starts_with(b"\xff\xfe") || value.starts_with(b"\xfe\xff") {
                remark("warning: the value looks like UTF-16, and is stored as it is; a token or a URL must be UTF-8");
            }
            let request = client.request(Method::PUT, &["secrets", name.as_str()])?;
            let request = request.query(&[("base_version", base_version)]).body(value.to_vec());
            show(json, &client.send(request).await?, |SecretSet { name, version, revision }| {
                let next = revision
                    .map(|number| format!(" Revision {number} rolls it out; `muster rollout status` follows it."));
                say(format!("Secret {name} is at version {version}.{}", next.unwrap_or_default()));
            })
        }
        SecretCommand::List => show(json, &client.get::<Vec<_>>(&["secrets"]).await?, |secrets| list(secrets)),
        SecretCommand::Remove { name } => {
            client.send::<()>(client.request(Method::DELETE, &["secrets", name.as_str()])?).await?;
            output::done(json, json!({ "name": name, "removed": true }), format!("Secret {name} is removed."))
        }
    }
}

fn list(secrets: &[SecretView]) {
    let rows = secrets.iter().map(|secret| {
        let used = match secret.deployed_version {
            Some(older) if older != secret.version => format!("version {older}"),
            _ => output::yes_no(secret.in_use),
        };
        [
            secret.name.to_string(),
            secret.version.to_string(),
            used,
            output::moment(secret.set_at),
            secret.author.clone(),
        ]
    });
    output::table("", ["NAME", "VERSION", "IN USE", "SET", "BY"], rows);
}

fn read(name: &Name) -> io::Result<Vec<u8>> {
    let (mut input, mut value) = (io::stdin().lock().take(MAX_SECRET as u64 + 1), Vec::new());
    if !io::stdin().is_terminal() {
        return input.read_to_end(&mut value).map(|_| value);
    }
    let echo = |setting| std::process::Command::new("stty").arg(setting).status();
    echo("-echo")?;
    let read = write!(io::stderr(), "Value of {name} (one line, not shown): ")
        .and_then(|()| input.read_until(b'\n', &mut value));
    echo("echo")?;
    remark("");
    read.map(|_| value)
}

/// `echo` and editors end a password with a newline that is no part of it. A key's last newline is part of it.
fn without_line_ending(value: &[u8]) -> &[u8] {
    let Ok(text) = str::from_utf8(value) else { return value };
    let line = text.strip_suffix('\n').map_or(text, |line| line.strip_suffix('\r').unwrap_or(line));
    if line.contains(|c: char| c.is_control() && c != '\t') {
        value
    } else {
        line.trim_start_matches('\u{feff}').as_bytes()
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_single_line_of_text_loses_its_ending() {
        for typed in ["hush", "hush\n", "hush\r\n", "\u{feff}hush\r\n"] {
            assert_eq!(super::without_line_ending(typed.as_bytes()), b"hush");
        }
        for exact in [&b"a\nb\n"[..], b"a\n\n", b"\xff\n", b"\0\n", b" a "] {
            assert_eq!(super::without_line_ending(exact), exact);
        }
    }
}
