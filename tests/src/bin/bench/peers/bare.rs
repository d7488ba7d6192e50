//! `bare-agent`, and the other end of its connection.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::mpsc;

use muster_tests::copy_executable;
use nix::unistd::Pid;
use quinn::rustls::pki_types::PrivatePkcs8KeyDer;

use super::network::{CONTROL, Daemon, Host};
use crate::usage::evict;

pub struct Bare {
    daemon: Daemon,
    connection: quinn::Connection,
}

impl Bare {
    /// Returns once it has sent its first sample.
    pub fn start(binary: &Path, host: &Host) -> Self {
        let identity = rcgen::generate_simple_self_signed(["bare.invalid".to_owned()]).unwrap();
        let key = PrivatePkcs8KeyDer::from(identity.signing_key.serialize_der());
        let config = quinn::ServerConfig::with_single_cert(vec![identity.cert.der().clone()], key.into()).unwrap();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let listen = async { quinn::Endpoint::server(config, format!("{CONTROL}:0").parse().unwrap()).unwrap() };
        let endpoint = runtime.block_on(listen);
        let (address, (sender, receiver)) = (endpoint.local_addr().unwrap(), mpsc::channel());
        std::thread::spawn(move || {
            runtime.block_on(async {
                let connection = endpoint.accept().await.unwrap().await.unwrap();
                connection.read_datagram().await.unwrap();
                sender.send(connection.clone()).unwrap();
                connection.closed().await;
            });
        });

        let (program, certificate) = (host.path("bare-agent"), host.path("bare.der"));
        copy_executable(binary, &program);
        evict(&program);
        fs::write(&certificate, identity.cert.der()).unwrap();
        let mut daemon = host.start("bare.log", Command::new(program).arg(address.to_string()).arg(certificate));
        let mut connection = None;
        daemon.wait_for("the bare agent's first sample", || {
            connection = receiver.try_recv().ok();
            connection.is_some()
        });
        Self { daemon, connection: connection.unwrap() }
    }

    pub fn pids(&self) -> Vec<Pid> {
        assert_eq!(self.connection.close_reason(), None, "the bare agent has lost its connection");
        self.daemon.process.family()
    }
}
