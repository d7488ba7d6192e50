//! What is in each sort of certificate. Installed agents rely on it, so it never changes.

use anyhow::Result;
use muster_shared::identity;
use muster_shared::names::NodeId;
use muster_shared::transport;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, KeyUsagePurpose,
    SanType, SerialNumber,
};
use time::OffsetDateTime;

/// Valid from 1970 to 4096 unless changed, so that no clock is too early for it.
fn named(common_name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.not_before = OffsetDateTime::UNIX_EPOCH;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params
}

/// A fleet's CAs are numbered from 1. A limit on the path would keep one from vouching for later ones.
pub fn ca(number: usize) -> CertificateParams {
    let mut params = named(&format!("Muster fleet CA {number}"));
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    params
}

/// Good for being a client, and nothing else.
pub fn node(node: &NodeId, expires_at: i64) -> Result<CertificateParams> {
    let mut params = named(node.as_str());
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
    params.serial_number = Some(SerialNumber::from_slice(&identity::random::<16>()?));
    params.not_after = OffsetDateTime::from_unix_timestamp(expires_at)?;
    Ok(params)
}

/// The node that a verified certificate was made for.
pub fn certified_node(certificate: &[u8]) -> Option<NodeId> {
    // A common name of 12 bytes. The issuer's is longer, and all that the node has chosen comes later.
    const COMMON_NAME: &[u8] = &[0x06, 0x03, 0x55, 0x04, 0x03, 0x0c, 12];
    let name = certificate.windows(COMMON_NAME.len() + 12).find_map(|window| window.strip_prefix(COMMON_NAME))?;
    str::from_utf8(name).ok()?.parse().ok()
}

pub fn coordinator() -> Result<CertificateParams> {
    let mut params = named("Muster coordinator");
    params.subject_alt_names = vec![SanType::DnsName(transport::SERVER_NAME.try_into()?)];
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    Ok(params)
}

/// `names` are DNS names and IP addresses. A node's certificate has none, and is not for servers.
pub fn https(names: &[String]) -> Result<CertificateParams> {
    let mut params = named("Muster API");
    params.subject_alt_names = CertificateParams::new(names)?.subject_alt_names;
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    params.use_authority_key_identifier_extension = true;
    Ok(params)
}
