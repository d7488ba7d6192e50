//! Prometheus node_exporter, with the collectors that it has by default.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;

use muster_tests::PATIENCE;
use nix::unistd::Pid;

use super::network::{self, Daemon, Host};
use crate::table::Table;

const PORT: u16 = 9100;

pub struct NodeExporter {
    daemon: Daemon,
    host: String,
}

impl NodeExporter {
    pub fn start(installed: &Path, host: &Host, table: &Table) -> Self {
        let mut command = network::command(installed.join("debian/usr/bin/prometheus-node-exporter"));
        // Debian turns this one on, but a light host has no systemd.
        let mut daemon = host.start("node_exporter.log", command.arg("--no-collector.systemd"));
        daemon.wait_for("node_exporter to listen", || TcpStream::connect((host.name.as_str(), PORT)).is_ok());
        let exporter = Self { daemon, host: host.name.clone() };
        let metrics = exporter.scrape();
        let build = metrics.lines().find(|line| line.starts_with("node_exporter_build_info")).unwrap();
        table.version("node_exporter", build.split_once(",version=\"").unwrap().1.split('"').next().unwrap());
        exporter
    }

    pub fn scrape(&self) -> String {
        let (mut stream, mut answer) = (TcpStream::connect((self.host.as_str(), PORT)).unwrap(), String::new());
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").and_then(|()| stream.read_to_string(&mut answer)).unwrap();
        assert!(answer.contains("\nnode_cpu_seconds_total"), "node_exporter answered {answer}");
        answer
    }

    pub fn pids(&self) -> Vec<Pid> {
        self.daemon.process.family()
    }
}
