//! A real etcd cluster on loopback.

use std::fs;
use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicU8, Ordering};

use base64::Engine;
use rcgen::ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, SanType};
use tempfile::TempDir;

use crate::command::{Ran, run};
use crate::process::{Process, read_log, show_log};
use crate::wait::wait_for;

/// Below the ports that the kernel hands out.
const FIRST_PORT: u16 = 23790;

pub struct Etcd {
    members: Vec<Option<Process>>,
    directory: TempDir,
    /// Members must know each other's ports before they start, so each cluster has a loopback address of its own.
    host: Ipv4Addr,
    options: Vec<String>,
    has_tls: bool,
}

impl Etcd {
    /// With these further options for each member.
    pub fn start(members: usize, options: &[&str]) -> Self {
        Self::launch(members, options, false)
    }

    /// It speaks TLS, and demands a client certificate. [`Self::file`] has `ca.pem`, `client.pem` and `client.key`.
    pub fn with_tls(members: usize) -> Self {
        Self::launch(members, &[], true)
    }

    fn launch(members: usize, options: &[&str], has_tls: bool) -> Self {
        static CLUSTERS: AtomicU8 = AtomicU8::new(1);
        let [.., high, low] = std::process::id().to_be_bytes();
        let mut etcd = Self {
            members: (0..members).map(|_| None).collect(),
            directory: tempfile::Builder::new().prefix("muster-etcd-").tempdir().unwrap(),
            host: Ipv4Addr::new(127, high | 0x80, low, CLUSTERS.fetch_add(1, Ordering::Relaxed)),
            options: options.iter().map(|&option| option.to_owned()).collect(),
            has_tls,
        };
        if has_tls {
            etcd.make_certificates();
        }
        (0..members).for_each(|member| etcd.revive(member));
        etcd.wait_for_quorum();
        etcd
    }

    fn make_certificates(&self) {
        let write = |name: &str, label: &str, der: &[u8]| {
            let text = base64::prelude::BASE64_STANDARD.encode(der);
            fs::write(self.file(name), format!("-----BEGIN {label}-----\n{text}\n-----END {label}-----\n")).unwrap();
        };
        let named = |name: &str| {
            let mut params = CertificateParams::default();
            params.distinguished_name.push(DnType::CommonName, name);
            params
        };
        let (mut ca, ca_key) = (named("ca"), KeyPair::generate().unwrap());
        ca.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        write("ca.pem", "CERTIFICATE", ca.self_signed(&ca_key).unwrap().der());
        let issuer = Issuer::new(ca, ca_key);
        // The gateway is a client of its own member, with the member's certificate.
        for (name, uses) in [("server", vec![ServerAuth, ClientAuth]), ("client", vec![ClientAuth])] {
            let (mut params, key) = (named(name), KeyPair::generate().unwrap());
            params.subject_alt_names = vec![SanType::IpAddress(IpAddr::V4(self.host))];
            params.extended_key_usages = uses;
            write(&format!("{name}.pem"), "CERTIFICATE", params.signed_by(&key, &issuer).unwrap().der());
            write(&format!("{name}.key"), "PRIVATE KEY", key.serialized_der());
        }
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Where a member listens for clients.
    pub fn address(&self, member: usize) -> String {
        format!("{}:{}", self.host, FIRST_PORT + 2 * member as u16)
    }

    fn client_url(&self, member: usize) -> String {
        format!("{}://{}", if self.has_tls { "https" } else { "http" }, self.address(member))
    }

    /// For `--store`.
    pub fn url(&self) -> String {
        format!("etcd://{}", Vec::from_iter((0..self.members.len()).map(|member| self.address(member))).join(","))
    }

    /// The options that lead `muster` here.
    pub fn store_options(&self) -> Vec<String> {
        let files = [("ca", "ca.pem"), ("cert", "client.pem"), ("key", "client.key")];
        let tls = files.iter().map(|(option, name)| format!("--etcd-{option}-file={}", self.file(name).display()));
        tls.filter(|_| self.has_tls).chain([format!("--store={}", self.url())]).collect()
    }

    /// Starts a member on the data that it has.
    pub fn revive(&mut self, member: usize) {
        let peer = |member: usize| format!("http://{}:{}", self.host, FIRST_PORT + 2 * member as u16 + 1);
        let all = Vec::from_iter((0..self.members.len()).map(|member| format!("m{member}={}", peer(member))));
        let mut etcd = Command::new("etcd");
        etcd.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path))).current_dir(self.directory.path());
        etcd.args(["--name", &format!("m{member}"), "--initial-cluster", &all.join(",")]).args(&self.options);
        etcd.args(["--listen-peer-urls", &peer(member), "--initial-advertise-peer-urls", &peer(member)]);
        etcd.args(["--listen-client-urls", &self.client_url(member)]);
        etcd.args(["--advertise-client-urls", &self.client_url(member)]);
        if self.has_tls {
            etcd.args(["--cert-file=server.pem", "--key-file=server.key"]);
            etcd.args(["--trusted-ca-file=ca.pem", "--client-cert-auth"]);
        }
        self.members[member] = Some(Process::spawn(&mut etcd, &self.file("log")));
    }

    pub fn wait_for_quorum(&self) {
        wait_for("etcd to have a quorum", || self.ctl(&["--command-timeout=1s", "get", "nothing"]).succeeded());
    }

    /// `kill -9`.
    pub fn kill(&mut self, member: usize) {
        self.members[member] = None;
    }

    /// SIGSTOP: it takes connections and says nothing.
    pub fn suspend(&self, member: usize) {
        self.members[member].as_ref().unwrap().suspend();
    }

    /// `etcdctl ARGUMENTS`, against the members that run.
    pub fn ctl(&self, arguments: &[&str]) -> Ran {
        let running = (0..self.members.len()).filter(|&member| self.members[member].is_some());
        let endpoints = Vec::from_iter(running.map(|member| self.client_url(member))).join(",");
        let mut ctl = Command::new("etcdctl");
        ctl.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path))).current_dir(self.directory.path());
        if self.has_tls {
            ctl.args(["--cacert=ca.pem", "--cert=client.pem", "--key=client.key"]);
        }
        run(ctl.args(["--endpoints", &endpoints]).args(arguments))
    }

    /// It grows with each write.
    pub fn revision(&self) -> i64 {
        self.ctl(&["get", "nothing", "--write-out=json"]).json()["header"]["revision"].as_i64().unwrap()
    }
}

impl Drop for Etcd {
    fn drop(&mut self) {
        if std::thread::panicking() {
            show_log("etcd's log", &read_log(&self.file("log")));
        }
    }
}
