//! Which store a fleet is in, as the operator says it.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use muster_shared::names::Endpoint;

const DEFAULT_LEASE: Duration = Duration::from_secs(5);
const DEFAULT_PORT: u16 = 2379;

#[derive(Debug, Clone, Default, clap::Args)]
pub struct Location {
    /// Share the fleet with other coordinators: etcd://HOST:PORT,HOST:PORT/PREFIX [default: a file in the state directory]
    #[arg(long, value_name = "URL", env = "MUSTER_STORE")]
    pub store: Option<EtcdUrl>,
    /// Speak TLS to etcd, and trust the authorities in this PEM file
    #[arg(long = "etcd-ca-file", value_name = "FILE", env = "MUSTER_ETCD_CA_FILE", requires = "store")]
    pub etcd_ca: Option<PathBuf>,
    /// Show etcd the client certificate in this PEM file
    #[arg(long = "etcd-cert-file", value_name = "FILE", env = "MUSTER_ETCD_CERT_FILE")]
    #[arg(requires_all = ["etcd_ca", "etcd_key"])]
    pub etcd_cert: Option<PathBuf>,
    /// The key of that certificate
    #[arg(long = "etcd-key-file", value_name = "FILE", env = "MUSTER_ETCD_KEY_FILE", requires = "etcd_cert")]
    pub etcd_key: Option<PathBuf>,
    /// How long a silent leader keeps its place [default: 5s]
    #[arg(long, value_name = "DURATION", env = "MUSTER_ETCD_LEASE", requires = "store", value_parser = lease)]
    pub etcd_lease: Option<Duration>,
    /// How much of etcd's history to keep; 0s leaves compaction to somebody else [default: 5m]
    #[arg(long, value_name = "DURATION", env = "MUSTER_ETCD_HISTORY", requires = "store")]
    #[arg(value_parser = humantime::parse_duration)]
    pub etcd_history: Option<Duration>,
}

impl Location {
    pub fn is_shared(&self) -> bool {
        self.store.is_some()
    }

    pub fn lease(&self) -> Duration {
        self.etcd_lease.unwrap_or(DEFAULT_LEASE)
    }

    /// `None`: Muster does not compact.
    pub fn history(&self) -> Option<Duration> {
        Some(self.etcd_history.unwrap_or(Duration::from_secs(300))).filter(|history| !history.is_zero())
    }
}

fn lease(text: &str) -> Result<Duration, String> {
    let lease = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    let fits = (2..=3600).contains(&lease.as_secs()) && lease.subsec_nanos() == 0;
    fits.then_some(lease).ok_or_else(|| "write whole seconds, from 2s to 1h".to_owned())
}

#[derive(Debug, Clone, PartialEq)]
pub struct EtcdUrl {
    pub endpoints: Vec<Endpoint>,
    /// Of all of the fleet's keys. It begins and ends with a slash.
    pub prefix: String,
}

impl FromStr for EtcdUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const FORM: &str = "write etcd://HOST:PORT,HOST:PORT/PREFIX; --etcd-ca-file turns TLS on";
        let (_, rest) =
            text.trim().split_once("://").filter(|(scheme, _)| scheme.eq_ignore_ascii_case("etcd")).ok_or(FORM)?;
        if rest.contains("://") {
            return Err(FORM.to_owned());
        }
        if rest.contains('@') {
            return Err("Muster does not log in to etcd; --etcd-cert-file gives it a certificate".to_owned());
        }
        let (hosts, path) = rest.split_once('/').unwrap_or((rest, ""));
        let endpoint = |host: &str| {
            let has_port = host.contains(':') && !host.ends_with(']');
            let whole = if has_port { host.to_owned() } else { format!("{host}:{DEFAULT_PORT}") };
            whole.parse().map_err(|_| format!("{host:?} is no HOST:PORT; {FORM}"))
        };
        let endpoints = hosts.split(',').map(str::trim).map(endpoint).collect::<Result<_, _>>()?;
        let path = Some(path.trim_matches('/')).filter(|path| !path.is_empty()).unwrap_or("muster");
        if !path.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/-_.".contains(&byte)) {
            return Err("the prefix may have letters, digits and / - _ . only".to_owned());
        }
        Ok(Self { endpoints, prefix: format!("/{path}/") })
    }
}

impl fmt::Display for EtcdUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let endpoints: Vec<_> = self.endpoints.iter().map(Endpoint::as_str).collect();
        write!(f, "etcd://{}{}", endpoints.join(","), self.prefix.trim_end_matches('/'))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_gets_the_usual_port_and_prefix() {
        let whole = |text: &str| text.parse::<EtcdUrl>().map(|url| url.to_string());
        assert_eq!(whole(" ETCD://a, b:1,[::1]\n").unwrap(), "etcd://a:2379,b:1,[::1]:2379/muster");
        assert_eq!(whole("etcd://a:1/fleets/prod/").unwrap(), "etcd://a:1/fleets/prod");
        for bad in ["", "a:1", "https://a", "etcd://", "etcd://a,", "etcd://a,etcd://b", "etcd://u:p@a", "etcd://a/?x"]
        {
            assert!(whole(bad).is_err(), "{bad}");
        }
    }
}
