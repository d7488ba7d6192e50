//! What holds for any input. Each module is a seeded test here, and a fuzz target in `fuzz/`.

pub mod credentials;
pub mod remote;
#[cfg(test)]
#[path = "../../fuzz/seeded.rs"]
mod seeded;

pub use crate::fleet::properties as fleet;
pub use crate::plan::template::properties as templates;

#[test]
fn the_fleet_file_keeps_its_properties() {
    seeded::holds(fleet::seeds(), fleet::check, 600);
}

#[test]
fn templates_keep_their_properties() {
    seeded::holds(templates::seeds(), templates::check, 1000);
}

#[test]
fn credentials_and_requests_keep_their_properties() {
    seeded::holds(credentials::seeds(), credentials::check, 1500);
}

#[test]
fn what_other_hosts_say_keeps_its_properties() {
    seeded::holds(remote::seeds(), remote::check, 3000);
}
