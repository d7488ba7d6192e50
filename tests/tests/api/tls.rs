//! The port's certificate, from the fleet's CA or from the operator.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use muster::pki::{Authority, Keys};
use muster::store::vault::Vault;
use muster_shared::identity::NodeKey;
use muster_shared::names::NodeId;
use muster_tests::{Build, Coordinator, Http, run, run_with_input};
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::ServerCertVerifier;
use rustls::pki_types::UnixTime;

fn pem(label: &str, der: &[u8]) -> String {
    format!("-----BEGIN {label}-----\n{}\n-----END {label}-----\n", BASE64_STANDARD.encode(der))
}

/// A new certificate that is its own authority, and its key.
fn self_signed() -> [String; 2] {
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    [pem("CERTIFICATE", made.cert.der()), pem("PRIVATE KEY", made.signing_key.serialized_der())]
}

#[test]
fn off_loopback_the_port_speaks_only_tls_with_a_certificate_that_follows_the_fleets_ca() {
    let mut coordinator = Coordinator::new(&Build::current());
    coordinator.serve_http("0.0.0.0");
    let token = coordinator.api_token("laptop", "read");
    let status = |ca: &str| run(coordinator.remote(&token, &["status"]).env("MUSTER_CA_FILE", ca));
    let plain = coordinator.http_url().replace("https://", "http://");
    Http::new(&plain, Some(&token)).get("/v1/status").fails(400, "speaks TLS");

    coordinator.write("first.pem", coordinator.run(&["ca", "certificate"]).ok());
    coordinator.write("other.pem", &self_signed()[0]);
    coordinator.write("empty.pem", "");
    status("first.pem").ok();
    status("other.pem").fails(1).says("cannot trust").says("muster ca certificate");
    status("empty.pem").fails(2).says("holds no certificate");
    status("absent.pem").fails(2).says("cannot read absent.pem");
    let mut misnamed = coordinator.remote(&token, &["status"]);
    misnamed.env("MUSTER_SERVER", coordinator.http_url().replace("127.0.0.1", "127.0.0.2"));
    run(misnamed.env("MUSTER_CA_FILE", "first.pem")).fails(1).says("--http-name");

    let mut browser = std::process::Command::new("openssl");
    browser.args(["s_client", "-sigalgs", "ECDSA+SHA256", "-connect", plain.trim_start_matches("http://")]);
    let shown = run_with_input(
        std::process::Command::new("openssl").args(["x509", "-fingerprint", "-sha256", "-noout"]),
        run(&mut browser).stdout,
    )
    .ok();
    let fingerprint = shown.split_once('=').unwrap().1.replace(':', "").to_lowercase();
    assert!(coordinator.log().contains(&format!("SHA-256 fingerprint {fingerprint}")), "{shown}");

    coordinator.run(&["ca", "rotate"]).ok();
    coordinator.run(&["ca", "retire"]).ok();
    coordinator.write("second.pem", coordinator.run(&["ca", "certificate"]).ok());
    status("second.pem").ok();
    status("first.pem").ok();
}

#[test]
fn the_operators_certificate_is_taken_up_once_both_of_its_files_are_renewed() {
    let mut coordinator = Coordinator::new(&Build::current());
    let [[old, old_key], [new, new_key]] = [self_signed(), self_signed()];
    let (certificate, key) = (coordinator.write("tls.crt", &old), coordinator.write("tls.key", &new_key));
    let options = [format!("--tls-cert-file={}", certificate.display()), format!("--tls-key-file={}", key.display())];
    let serve = ["serve", "--listen=127.0.0.1:0", "--http=127.0.0.1:0", &options[0], &options[1]];
    coordinator.run(&serve).fails(1).says("tls.key is not the key of");

    coordinator.write("tls.key", &old_key);
    coordinator.options.extend(options);
    coordinator.serve_http("127.0.0.1");
    let token = coordinator.api_token("laptop", "read");
    let is_trusted_by = |ca: &str| {
        run(coordinator.remote(&token, &["status"]).env("MUSTER_CA_FILE", coordinator.write("ca.pem", ca))).succeeded()
    };
    assert!(is_trusted_by(&old));
    // As Notepad and PowerShell save them.
    coordinator.write("tls.crt", format!("\u{feff}{new}"));
    assert!(is_trusted_by(&old) && coordinator.log().contains("keeps its old certificate"));
    let utf16 = Vec::from_iter(format!("\u{feff}{new_key}").encode_utf16().flat_map(u16::to_le_bytes));
    coordinator.write("tls.key", utf16);
    assert!(is_trusted_by(&new) && !is_trusted_by(&old));
}

#[test]
fn a_nodes_certificate_does_not_pass_for_the_servers_even_under_its_own_name() {
    let vault = Vault::with_key(&[7; 32]).unwrap();
    let authority = Authority::open(&Keys::generate(&vault, Default::default()).unwrap(), &vault).unwrap();
    let id = NodeId::from_bytes([0xab; 6]);
    let node = authority.certify(id.clone(), NodeKey::generate().unwrap().public()).unwrap().certificate;
    let server = authority.https(&[id.to_string()]).unwrap();

    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(server.roots);
    let verifier = WebPkiServerVerifier::builder_with_provider(Arc::new(roots), muster_shared::transport::crypto());
    let (verifier, name) = (verifier.build().unwrap(), id.as_str().try_into().unwrap());
    assert!(verifier.verify_server_cert(&server.chain[0], &[], &name, &[], UnixTime::now()).is_ok());
    let refusal = verifier.verify_server_cert(&node.into(), &[], &name, &[], UnixTime::now()).unwrap_err();
    assert!(format!("{refusal:?}").contains("InvalidPurpose"), "{refusal:?}");
}
