//! What is sent to a machine, and what its answer means. The other end is `remote.sh`.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use muster_shared::durable::Stored;
use muster_shared::names::Arch;
use muster_shared::text::{clip, one_line};
use muster_shared::token::JoinToken;
use tokio::io::AsyncReadExt;

use super::connection::{Connection, Output};
use super::{Login, MaintenanceKey, Marker, SshError};

/// Becomes root and runs the script on the first line of the input, which keeps every value out of the process list.
/// With no `!`, backslash or newline, this means the same in every login shell. A line cut short runs nothing.
const COMMAND: &str = concat!(
    r#"sh -c 'if [ "$(id -u)" = 0 ]; then exec sh -c "$0"; else exec sudo -n sh -c "$0"; fi' "#,
    r#"'read -r script && eval "$(echo "$script" | base64 -d)"'"#,
);
/// Tells the lines of the answer from what login scripts print.
const ANSWER_PREFIX: &str = "@muster ";

/// One run of `remote.sh`.
pub struct Errand<'a> {
    variables: BTreeMap<&'static str, String>,
    upload: Option<&'a Path>,
    limit: Duration,
}

impl<'a> Errand<'a> {
    pub fn inspect() -> Self {
        Self { variables: [("errand", "inspect".to_owned())].into(), upload: None, limit: Duration::from_secs(90) }
    }

    pub fn install(login: &Login, key: &MaintenanceKey, token: &JoinToken) -> Self {
        Self::change("install", login, key).with("token", &token.reveal())
    }

    pub fn release(login: &Login, key: &MaintenanceKey, keep_files: bool) -> Self {
        Self::change("release", login, key).with("keep_files", if keep_files { "yes" } else { "" })
    }

    fn change(errand: &str, login: &Login, key: &MaintenanceKey) -> Self {
        Self { variables: BTreeMap::new(), upload: None, limit: Duration::from_secs(600) }
            .with("errand", errand)
            .with("user", &login.user)
            .with("keys_path", login.authorized_keys_path.as_deref().unwrap_or(".ssh/authorized_keys"))
            .with("keys_script", include_str!("authorized_keys.sh"))
            .with("public_key", &one_line(&key.public))
    }

    fn with(mut self, name: &'static str, value: &str) -> Self {
        self.variables.insert(name, value.to_owned());
        self
    }

    pub fn uploading(self, agent: &'a Path) -> Self {
        Self { upload: Some(agent), ..self }
    }

    /// Any other marker on the machine stops the errand, and comes back as [`Answer::marker`].
    pub fn expecting_marker(self, bytes: &[u8]) -> Self {
        self.with("our_marker", &STANDARD.encode(bytes))
    }

    pub async fn run(&self, connection: &Connection<'_>) -> Result<Answer, SshError> {
        let output = match self.upload {
            None => connection.run(COMMAND, self.script(0).as_bytes(), self.limit).await?,
            Some(path) => {
                let unreadable = |error| SshError::Failed(format!("cannot read {}: {error}", path.display()));
                let file = tokio::fs::File::open(path).await.map_err(unreadable)?;
                let script = self.script(file.metadata().await.map_err(unreadable)?.len());
                let file = tokio::io::BufReader::with_capacity(256 << 10, file);
                connection.run(COMMAND, script.as_bytes().chain(file), self.limit).await?
            }
        };
        Answer::parse(&output, &connection.login.user)
    }

    fn script(&self, upload_size: u64) -> String {
        let variables: String =
            self.variables.iter().map(|(name, value)| format!("{name}={}\n", quote(value))).collect();
        STANDARD.encode(format!("{variables}upload_size={upload_size}\n{}", include_str!("remote.sh"))) + "\n"
    }
}

fn quote(value: &str) -> String {
    format!("'{}'", value.replace('\'', r"'\''"))
}

/// The fields that the script printed. They are a machine's word, so untrusted.
pub struct Answer(BTreeMap<String, Vec<u8>>);

impl Answer {
    pub fn parse(output: &Output, user: &str) -> Result<Self, SshError> {
        let field = |line: &str| {
            let (name, value) = line.strip_prefix(ANSWER_PREFIX)?.split_once('=')?;
            Some((name.to_owned(), STANDARD.decode(value).ok()?))
        };
        let answer = Self(output.stdout.lines().filter_map(field).collect());
        if answer.0.contains_key("outcome") {
            return Ok(answer);
        }
        let mut said = output.stdout.lines().chain(output.stderr.lines());
        let said = said.rfind(|line| !line.trim().is_empty() && !line.starts_with(ANSWER_PREFIX));
        let said = clip(&one_line(said.unwrap_or("no message")), 300);
        Err(if answer.0.contains_key("began") {
            SshError::Failed(format!("the work on the machine broke off: {said}"))
        } else {
            SshError::Denied(format!("{user} cannot run commands as root ({said}); use root, or passwordless sudo"))
        })
    }

    pub fn bytes(&self, name: &str) -> &[u8] {
        self.0.get(name).map_or(&[], Vec::as_slice)
    }

    pub fn text(&self, name: &str) -> String {
        clip(&one_line(&String::from_utf8_lossy(self.bytes(name))), 1000)
    }

    pub fn marker(&self) -> Result<Option<Marker>, SshError> {
        let marker = self.0.get("marker").map(|json| Marker::from_json(json)).transpose();
        marker.map_err(|error| SshError::MarkerUnreadable(clip(&one_line(&error.to_string()), 300)))
    }

    /// The kernel's name for the architecture, turned into Rust's.
    pub fn arch(&self) -> Result<Arch, SshError> {
        let machine = self.text("machine");
        let name = match machine.as_str() {
            "i386" | "i486" | "i586" | "i686" => "x86",
            "ppc64" | "ppc64le" => "powerpc64",
            arm if arm.starts_with("armv") => "arm",
            same => same,
        };
        name.parse().map_err(|error| SshError::Failed(format!("uname -m gave no answer that makes sense: {error}")))
    }

    pub fn needs_agent(&self) -> bool {
        self.text("outcome") == "needs-agent"
    }

    pub fn expect_done(&self) -> Result<(), SshError> {
        let cause = self.text("cause");
        match self.text("outcome").as_str() {
            "done" => Ok(()),
            "marker-unreadable" => Err(SshError::MarkerUnreadable(cause)),
            "cannot-run" => Err(SshError::CannotRun(cause)),
            _ => Err(SshError::Failed(cause)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_reaches_the_script_as_it_is() {
        let value = "a'b\"c $(d) `e` \\ \n; f";
        let script = format!("value={}; printf %s \"$value\"", quote(value));
        let output = std::process::Command::new("sh").args(["-c", &script]).output().unwrap();
        assert_eq!(String::from_utf8(output.stdout).unwrap(), value);
    }

    #[test]
    fn what_a_machine_says_cannot_steer_a_terminal() {
        let (outcome, cause) = (STANDARD.encode("failed"), STANDARD.encode("a\n\x1b[2Jb"));
        let stdout = format!("Welcome!\n@muster cause={cause}\n@muster outcome={outcome}\n");
        let answer = Answer::parse(&Output { stdout, stderr: String::new() }, "root").unwrap();
        assert_eq!(answer.expect_done(), Err(SshError::Failed("a \\u{1b}[2Jb".to_owned())));
    }

    #[test]
    fn an_answer_that_breaks_off_never_reads_as_a_free_machine() {
        let output = Output { stdout: "@muster began=\n".to_owned(), stderr: "Killed\n".to_owned() };
        assert!(matches!(Answer::parse(&output, "root"), Err(SshError::Failed(cause)) if cause.ends_with("Killed")));
    }
}
