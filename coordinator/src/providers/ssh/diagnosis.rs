//! Why `ssh` did not get in, from its logs.

use muster_shared::text::{clip, one_line};

use super::SshError;
use super::connection::Connection;

const WRONG_HOST_KEY: &str = "Host key verification failed";
const WRONG_USER_KEY: &str = "Permission denied (";

impl Connection<'_> {
    pub async fn diagnose(&self, stderr: &str) -> SshError {
        let (machine_log, jump_log) = (self.read("machine.log"), self.read("jump.log"));
        let jump =
            self.login.jump.as_ref().filter(|_| last_complaint(&jump_log).is_some() && !was_refused(&machine_log));
        let (who, user, log) = match jump {
            Some(jump) => (format!("the jump host {jump}"), jump.user.as_ref().unwrap_or(&self.login.user), jump_log),
            None => ("the machine".to_owned(), &self.login.user, machine_log),
        };
        if log.contains(WRONG_HOST_KEY) {
            let shown = log.split_whitespace().find(|word| word.starts_with("SHA256:"));
            let shown = shown.map(|print| format!(" ({})", one_line(print.trim_end_matches('.')))).unwrap_or_default();
            return SshError::HostKeyChanged(format!(
                "{who} shows another key{shown} than the pinned one; if that is expected, give the new host key in \
                 the fleet file"
            ));
        }
        if log.contains(WRONG_USER_KEY) {
            return SshError::Denied(format!("{who} does not let {user} in: {}", self.why_no_key_fits().await));
        }
        let cause = last_complaint(&log).or(last_complaint(stderr)).unwrap_or("the connection was lost");
        let cause = clip(&one_line(cause.trim_start_matches("ssh: ")), 300);
        SshError::Unreachable(if jump.is_none() { cause } else { format!("{who} says: {cause}") })
    }

    async fn why_no_key_fits(&self) -> &'static str {
        if self.login.bootstrap_key.is_none() {
            return "it does not know the maintenance key; give the provider a bootstrap_key";
        }
        match self.program("ssh-keygen").args(["-y", "-P", "", "-f", "bootstrap-key"]).output().await {
            Ok(read) if String::from_utf8_lossy(&read.stderr).contains("passphrase") => {
                "the bootstrap key has a passphrase; give a copy without one (ssh-keygen -p -N '' -f COPY)"
            }
            Ok(read) if !read.status.success() => "the bootstrap key is not a private SSH key; is it the .pub file?",
            _ => "it takes neither the maintenance key nor the bootstrap key; add the bootstrap key for that user",
        }
    }
}

fn was_refused(log: &str) -> bool {
    log.contains(WRONG_HOST_KEY) || log.contains(WRONG_USER_KEY)
}

/// The last line of a log that names a cause.
fn last_complaint(log: &str) -> Option<&str> {
    const NO_CAUSE: [&str; 5] = [
        "Warning: Permanently added",
        "stdio forwarding failed",
        "Load key",
        "Killed by",
        "Connection closed by UNKNOWN",
    ];
    log.lines().map(str::trim).rfind(|line| !line.is_empty() && !NO_CAUSE.iter().any(|idle| line.starts_with(idle)))
}
