//! Makes a libFuzzer target of a module that has `seeds()` and `check(&[u8])`.

pub use libfuzzer_sys::fuzz_target;

#[macro_export]
macro_rules! target {
    ($($module:ident)::+) => {
        $crate::fuzz_target!(init: $crate::sow($($module)::+::seeds()), |bytes: &[u8]| $($module)::+::check(bytes));
    };
}

/// Adds the seeds to the corpus that `scripts/fuzz` names.
pub fn sow(seeds: Vec<Vec<u8>>) {
    let Some(corpus) = std::env::var_os("MUSTER_CORPUS").map(std::path::PathBuf::from) else { return };
    for (number, seed) in seeds.iter().enumerate() {
        std::fs::write(corpus.join(format!("seed-{number}")), seed).expect("cannot write to the corpus");
    }
}
