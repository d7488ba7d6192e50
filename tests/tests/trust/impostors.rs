//! Both sides accept only the fleet's own CA, and each other only in their own roles.

use std::sync::Arc;

use muster_agent::link::channel::{Stage, try_address};
use muster_shared::names::Endpoint;
use muster_shared::transport::{self, Connection, Ending};
use muster_shared::wire::Message;
use muster_tests::ScriptedAgent;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::*;

/// What a real agent that pins `victim`'s CA makes of this address.
#[track_caller]
fn assert_distrusted(victim: &ScriptedAgent, address: &Endpoint, over: Transport, why: &str) {
    let shortfall = victim.finish(try_address(address, over, victim.token.ca, None)).err().expect("it was trusted");
    let cause = format!("{:#}", shortfall.cause);
    assert!(shortfall.stage == Stage::Handshake && cause.contains(why), "{over}: {cause}");
}

/// Serves one handshake with this chain and key.
async fn pose(chain: Vec<CertificateDer<'static>>, key: &[u8], alpn: &[u8], over: Transport) -> Endpoint {
    let tls = rustls::ServerConfig::builder_with_provider(transport::crypto()).with_safe_default_protocol_versions();
    let key = rustls::pki_types::PrivatePkcs8KeyDer::from(key.to_vec());
    let signer = transport::crypto().key_provider.load_private_key(PrivateKeyDer::from(key)).unwrap();
    // Unlike the usual way, this lets a key go with a certificate that is not its own.
    let shown = rustls::sign::SingleCertAndKey::from(rustls::sign::CertifiedKey::new(chain, signer));
    let mut tls = tls.unwrap().with_no_client_auth().with_cert_resolver(Arc::new(shown));
    tls.alpn_protocols = vec![alpn.to_vec()];
    let address = if over == Transport::Tcp {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr();
        tokio::spawn(async move { Connection::accept_tcp(listener.accept().await?.0, tls.into()).await });
        address
    } else {
        let config = transport::quic_server(tls.into()).unwrap();
        let endpoint = quinn::Endpoint::server(config, ([127, 0, 0, 1], 0).into()).unwrap();
        let address = endpoint.local_addr();
        tokio::spawn(async move { endpoint.accept().await.unwrap().await });
        address
    };
    address.unwrap().to_string().parse().unwrap()
}

#[test]
fn an_agent_obeys_no_other_ca_no_node_and_nobody_who_only_copied_the_certificate() {
    let (own, other) = (coordinator(""), coordinator(""));
    let node = ScriptedAgent::connect(&own.join_token("edge", &[]));
    let Connection::Quic(quic) = &node.connection else { unreachable!() };
    let genuine = *quic.peer_identity().unwrap().downcast::<Vec<CertificateDer<'static>>>().unwrap();
    let as_node = [&[node.join().into()], &genuine[1..]].concat();
    for over in BOTH {
        assert!(node.finish(try_address(&node.token.addresses[0], over, node.token.ca, None)).is_ok());
        assert_distrusted(&node, &other.address().parse().unwrap(), over, "another CA");
        for (chain, alpn, why) in [
            (&as_node, transport::ALPN, "extended key usage"),
            (&genuine, transport::ALPN, "BadSignature"),
            (&genuine, &b"h3"[..], "is not Muster's"),
        ] {
            assert_distrusted(&node, &node.finish(pose(chain.clone(), node.key.pkcs8(), alpn, over)), over, why);
        }
    }
}

#[test]
fn a_coordinator_accepts_no_node_of_another_fleet() {
    let (own, other) = (coordinator(""), coordinator(""));
    for over in BOTH {
        let mut agent = ScriptedAgent::connect_over(&other.join_token("edge", &[]), over);
        let certificate = agent.join();
        agent.token = own.join_token("edge", &[]).parse().unwrap();
        agent.reconnect_with(&certificate);
        assert!(agent.try_open(&Message::Confirm(1)).is_err());
        assert_eq!(agent.ending(), Ending::Rejected);
    }
}
