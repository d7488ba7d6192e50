//! A VRRP instance, as keepalived or its config describes it.

use std::net::IpAddr;

use muster_shared::report::{VrrpState, VrrpStatus};

/// It has no `Debug`, because of the password.
#[derive(Clone)]
pub struct Instance {
    pub name: String,
    pub state: VrrpState,
    pub is_generated: bool,
    pub drainable: bool,
    pub router_id: Option<u8>,
    pub version: Option<u8>,
    pub interval_millis: Option<u32>,
    pub password: Option<String>,
    pub interface: Option<String>,
    pub source: Option<IpAddr>,
    /// Empty with multicast.
    pub peers: Vec<IpAddr>,
    pub addresses: Vec<Address>,
}

#[derive(Clone)]
pub struct Address {
    pub ip: IpAddr,
    /// As it was written, with any prefix length.
    pub text: String,
    pub device: Option<String>,
    /// Peers ignore each other's adverts unless they agree on these.
    pub is_advertised: bool,
}

impl Instance {
    pub fn new(name: &str, state: VrrpState) -> Self {
        Self {
            name: name.to_owned(),
            state,
            is_generated: false,
            drainable: false,
            router_id: None,
            version: None,
            interval_millis: None,
            password: None,
            interface: None,
            source: None,
            peers: Vec::new(),
            addresses: Vec::new(),
        }
    }

    /// From a line such as `192.0.2.1/24 dev eth0`.
    pub fn add_address(&mut self, words: &[&str], is_advertised: bool) {
        let Some(text) = words.first() else { return };
        let Some(Ok(ip)) = text.split('/').next().map(str::parse) else { return };
        let device = words.iter().skip_while(|word| **word != "dev").nth(1);
        let device = device.and_then(|device| device.split('@').next()).map(str::to_owned);
        self.addresses.push(Address { ip, text: (*text).to_owned(), device, is_advertised });
    }

    pub fn ips(&self) -> impl Iterator<Item = IpAddr> {
        self.addresses.iter().map(|address| address.ip)
    }

    pub fn has(&self, ip: IpAddr) -> bool {
        self.ips().any(|own| own == ip)
    }

    pub fn status(&self) -> VrrpStatus {
        VrrpStatus {
            instance: self.name.clone(),
            router_id: self.router_id,
            addresses: self.ips().collect::<std::collections::BTreeSet<_>>().into_iter().collect(),
            state: self.state,
            drainable: self.drainable || self.is_generated,
            problem: None,
            repairs: 0,
        }
    }
}
