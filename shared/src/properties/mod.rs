//! What holds for any input. Each module is a seeded test here, and a fuzz target in `fuzz/`.
#![allow(clippy::unwrap_used, reason = "a panic is how a check fails")]

pub mod names;
#[cfg(test)]
#[path = "../../../fuzz/seeded.rs"]
mod seeded;
pub mod wire;

pub use crate::transport::mux::properties as streams;

#[test]
fn streams_over_tcp_keep_their_properties() {
    seeded::holds(streams::seeds(), streams::check, 2000);
}

#[test]
fn the_wire_decoder_keeps_its_properties() {
    seeded::holds(wire::seeds(), wire::check, 4000);
}

#[test]
fn tokens_stamps_and_names_keep_their_properties() {
    seeded::holds(names::seeds(), names::check, 4000);
}
