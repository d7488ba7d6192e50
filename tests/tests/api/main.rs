//! The API over HTTP: tokens, TLS, browsers, and the command line from another machine.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod answers;
mod browsers;
mod coordinators;
mod planning;
mod remote;
mod routes;
mod tls;
mod tokens;

use std::io::{Read, Write};
use std::net::TcpStream;

use muster_tests::{Coordinator, PATIENCE};
use serde_json::Value;

fn motd(text: &str) -> String {
    format!("name = 'test'\nrollout.soak = '0s'\n[pools.edge]\n[[files]]\npath = '/etc/motd'\ncontent = '{text}'\n")
}

/// What `plan --out saved.plan` wrote.
fn saved_plan(coordinator: &Coordinator) -> Value {
    serde_json::from_slice(&std::fs::read(coordinator.fleet_dir().join("saved.plan")).unwrap()).unwrap()
}

/// A request whose answer is read later.
struct Open(TcpStream);

impl Open {
    fn get(coordinator: &Coordinator, token: &str, path: &str) -> Self {
        let mut stream = TcpStream::connect(coordinator.http_url().split_once("://").unwrap().1).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        let head = format!("host: localhost\r\nauthorization: Bearer {token}\r\nconnection: close");
        stream.write_all(format!("GET {path} HTTP/1.1\r\n{head}\r\n\r\n").as_bytes()).unwrap();
        Self(stream)
    }

    /// Returns once the coordinator has hung up.
    fn rest(mut self) -> String {
        let mut answer = String::new();
        self.0.read_to_string(&mut answer).unwrap();
        answer
    }
}
