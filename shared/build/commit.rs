//! The build script of both programs: finds the commit that `muster_shared::stamp!` puts into the binary.

use std::fs;
use std::path::Path;
use std::process::Command;

fn git(arguments: &[&str]) -> Option<String> {
    let output = Command::new("git").args(["--no-optional-locks", "-C", ".."]).args(arguments).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

fn commit_from_git() -> Option<String> {
    // A source tarball unpacked inside somebody else's repository must not take that repository's commit.
    if !git(&["rev-parse", "--show-prefix"])?.is_empty() {
        return None;
    }
    let head = git(&["rev-parse", "HEAD"])?;
    // Both programs watch all sources, so that one build gives them the same commit.
    let sources = ["agent", "coordinator", "examples/demo", "shared", "systemd", "Cargo.toml", "Cargo.lock"];
    let mut watched: Vec<String> = sources.map(String::from).into();
    watched.extend(["HEAD", "logs/HEAD", "refs/heads"].iter().filter_map(|n| git(&["rev-parse", "--git-path", n])));
    for path in watched.iter().map(|path| Path::new("..").join(path)).filter(|path| path.exists()) {
        println!("cargo::rerun-if-changed={}", path.display());
    }
    let changes = git(&[&["status", "--porcelain", "--"][..], &sources].concat())?;
    Some(if changes.is_empty() { head } else { format!("{head}-dirty") })
}

/// `cargo install --git` needs no git program. Its checkout is never edited, and has one branch.
fn commit_from_cargos_checkout() -> Option<String> {
    let read = |name: &str| Some(fs::read_to_string(Path::new("..").join(name)).ok()?.trim().to_owned());
    read(".cargo-ok")?;
    let head = read(".git/HEAD")?;
    head.strip_prefix("ref: ").map_or(Some(head.clone()), |branch| read(&format!(".git/{branch}")))
}

fn main() {
    println!("cargo::rerun-if-env-changed=MUSTER_COMMIT");
    let given = std::env::var("MUSTER_COMMIT").ok().filter(|commit| !commit.is_empty());
    let known = given.or_else(commit_from_cargos_checkout).or_else(commit_from_git);
    // A build of unknown origin counts as dirty, so that two of them are told apart by their hashes.
    let commit = known.unwrap_or_else(|| "unknown-dirty".to_owned());
    if commit.len() > 64 || !commit.bytes().all(|b| b.is_ascii_alphanumeric() || b"._+-".contains(&b)) {
        println!("cargo::error=MUSTER_COMMIT must be at most 64 letters, digits, '.', '_', '+' or '-'");
    }
    println!("cargo::rustc-env=MUSTER_BUILD_COMMIT={commit}");
    println!("cargo::rustc-env=MUSTER_BUILD_ARCH={}", std::env::var("CARGO_CFG_TARGET_ARCH").unwrap_or_default());
}
