//! How to reach one machine, and the `ssh_config` that says so.

use std::fmt;
use std::net::Ipv6Addr;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq)]
pub struct Jump {
    /// Without one, the user of the machine behind it.
    pub user: Option<String>,
    pub host: String,
    pub port: u16,
}

/// Keys as "type base64". Where there is none, the key shown at first contact is accepted.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HostKeys {
    pub machine: Option<String>,
    pub jump: Option<String>,
}

#[derive(Clone)]
pub struct Login {
    pub host: String,
    pub port: u16,
    /// Root, or a user with passwordless sudo.
    pub user: String,
    pub jump: Option<Jump>,
    pub host_keys: HostKeys,
    /// The text of a private key.
    pub bootstrap_key: Option<String>,
    /// As sshd's `AuthorizedKeysFile`: relative to the user's home, with `%h` and `%u`.
    pub authorized_keys_path: Option<String>,
}

/// Nothing of the account that runs the coordinator takes part: not its agent, its keys or its known hosts.
const FOR_BOTH_HOPS: &str = "\
Host *
  BatchMode yes
  PreferredAuthentications publickey
  IdentitiesOnly yes
  IdentityAgent none
  IdentityFile maintenance-key
  GlobalKnownHostsFile /dev/null
  HashKnownHosts no
  UpdateHostKeys no
  CheckHostIP no
  ServerAliveInterval 10
  ServerAliveCountMax 3
  RequestTTY no
  EscapeChar none
  LogLevel INFO
";

impl Login {
    /// Names the hosts `machine` and `jump`, and each file relative to the directory that `ssh` runs in.
    pub(super) fn ssh_config(&self) -> Result<String, String> {
        let mut config = hop("machine", &self.user, &self.host, self.port, self.host_keys.machine.is_some())?;
        if let Some(jump) = &self.jump {
            // Longer than the first hop's limit, so that a dead jump host is named as the cause.
            config += "  ConnectTimeout 25\n  ProxyCommand ssh -F config -E jump.log -W '[%h]:%p' jump\n";
            let user = jump.user.as_ref().unwrap_or(&self.user);
            config += &hop("jump", user, &jump.host, jump.port, self.host_keys.jump.is_some())?;
        }
        config += "  ConnectTimeout 15\n";
        config += FOR_BOTH_HOPS;
        if self.bootstrap_key.is_some() {
            config += "  IdentityFile bootstrap-key\n";
        }
        Ok(config)
    }
}

fn hop(alias: &str, user: &str, host: &str, port: u16, pinned: bool) -> Result<String, String> {
    let (user, host) = (checked_user(user)?, checked_host(host)?);
    let checking = if pinned { "yes" } else { "accept-new" };
    Ok(format!(
        "Host {alias}\n  HostName {host}\n  Port {port}\n  User {user}\n  HostKeyAlias {alias}\n  \
         UserKnownHostsFile {alias}.known\n  StrictHostKeyChecking {checking}\n"
    ))
}

fn is_word(text: &str, punctuation: &str) -> bool {
    (1..=253).contains(&text.len())
        && !text.starts_with('-')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
}

fn checked_user(user: &str) -> Result<&str, String> {
    if is_word(user, "-_.@") { Ok(user) } else { Err(format!("{user:?} is not a user name")) }
}

fn checked_host(host: &str) -> Result<&str, String> {
    let bare = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
    if is_word(host, "-_.") || bare.parse::<Ipv6Addr>().is_ok() {
        Ok(bare)
    } else {
        Err(format!("{host:?} is neither a host name nor an IP address"))
    }
}

/// "type base64", without the comment that a `.pub` file adds.
pub(super) fn checked_host_key(key: &str) -> Result<String, String> {
    match key.split_whitespace().collect::<Vec<_>>()[..] {
        [kind, blob, ..] if is_word(kind, "-@.") && blob.starts_with("AAAA") => Ok(format!("{kind} {blob}")),
        _ => Err("the host key is not in the form \"ssh-ed25519 AAAA...\"".to_owned()),
    }
}

impl std::str::FromStr for Jump {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let explained = |cause: String| format!("{cause}; write the jump host as [user@]host[:port]");
        let (user, place) = text.rsplit_once('@').map_or((None, text), |(user, place)| (Some(user), place));
        let (host, port) = match place.rsplit_once(':') {
            Some((host, port)) if checked_host(place).is_err() => (host, port),
            _ => (place, "22"),
        };
        let bad_port = || explained(format!("{port:?} is not a port from 1 to 65535"));
        Ok(Self {
            user: user.map(checked_user).transpose().map_err(explained)?.map(str::to_owned),
            host: checked_host(host).map_err(explained)?.to_owned(),
            port: port.parse().ok().filter(|&port| port != 0).ok_or_else(bad_port)?,
        })
    }
}

impl fmt::Display for Jump {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { user, host, port } = self;
        if let Some(user) = user {
            write!(f, "{user}@")?;
        }
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_jump_host_is_written_as_ssh_takes_it() {
        for (given, meant) in [
            ("bastion", "bastion:22"),
            ("ops@bastion:2222", "ops@bastion:2222"),
            ("ops@corp@10.0.0.1", "ops@corp@10.0.0.1:22"),
            ("fd00::1", "[fd00::1]:22"),
            ("[fd00::1]", "[fd00::1]:22"),
            ("ops@[fd00::1]:23", "ops@[fd00::1]:23"),
        ] {
            assert_eq!(given.parse::<Jump>().unwrap().to_string(), meant);
        }
    }

    #[test]
    fn nothing_in_a_jump_host_can_become_an_option_or_a_command() {
        for bad in ["", "@a", "a:", "a:0", "a:70000", "-oProxyCommand=x", "a b", "a\nUser b", "$(x)@a", "a'b", "%h"] {
            assert!(bad.parse::<Jump>().is_err(), "{bad:?}");
        }
    }

    #[test]
    fn a_host_key_is_one_key_on_one_line() {
        assert_eq!(checked_host_key("ssh-ed25519 AAAAC3 root@a\n* ssh-rsa AAAAB").unwrap(), "ssh-ed25519 AAAAC3");
        assert!(checked_host_key("SHA256:abc").is_err());
    }
}
