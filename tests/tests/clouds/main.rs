//! Cloud pools against the simulators: the clients alone, the vendors' clients, and the real coordinator.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

/// Makes a module of three tests, one for each cloud, from each function that takes a cloud.
macro_rules! in_every_cloud {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            use muster_tests::cloud::Cloud;
            #[test]
            fn hetzner() {
                super::$test(Cloud::Hetzner);
            }
            #[test]
            fn cloudscale() {
                super::$test(Cloud::Cloudscale);
            }
            #[test]
            fn ibm() {
                super::$test(Cloud::Ibm);
            }
        }
    )+};
}

mod account;
mod client_addresses;
mod client_servers;
mod crashes;
mod failures;
mod floating;
mod lifecycle;
mod site;
mod vendors;
