//! What holds for any input. It is a seeded test here, and a fuzz target in `fuzz/`.
#![allow(clippy::unwrap_used, reason = "a panic is how a check fails")]

pub mod host;
#[cfg(test)]
#[path = "../../../fuzz/seeded.rs"]
mod seeded;

#[test]
fn what_reads_the_machine_keeps_its_properties() {
    seeded::holds(host::seeds(), host::check, 3000);
}
