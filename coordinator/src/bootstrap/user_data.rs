//! What a new server is given to run at its first boot.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use muster_shared::names::Arch;
use muster_shared::token::JoinToken;

use super::Sha256;

/// Hetzner's limit, which is the lowest of the clouds.
const MAX_SIZE: usize = 32 << 10;
/// What [`check_own`] leaves for Muster's part. Only a great many addresses need more.
const OUR_ROOM: usize = 5 << 10;
const SCRIPT: &str = include_str!("join.sh");
/// By these cloud-init tells what a part is.
const BEGINNINGS: [&str; 6] =
    ["#!", "#cloud-config", "#cloud-boothook", "#include", "#part-handler", "## template: jinja"];

/// `own` is the pool's. No error quotes it, because it may be a secret.
pub fn user_data(token: &JoinToken, agents: &BTreeMap<Arch, Sha256>, own: Option<&str>) -> Result<String, String> {
    if agents.is_empty() {
        return Err("the coordinator has no agent for a new server to fetch; `muster release add` registers one".into());
    }
    // The types of all three admit no quote and no space.
    let script = SCRIPT
        .replace("@ADDRESSES@", &Vec::from_iter(token.addresses.iter().map(|address| address.as_str())).join(" "))
        .replace("@AGENTS@", &Vec::from_iter(agents.iter().map(|(arch, sum)| format!("{arch}={sum}"))).join(" "))
        .replace("@TOKEN@", &token.reveal());
    let whole = match own.map(part).transpose()?.flatten() {
        None => script,
        Some(own) => {
            let mut boundaries = (0u32..).map(|number| format!("=muster-{number}="));
            let boundary = boundaries.find(|boundary| !own.contains(boundary)).unwrap_or_default();
            // Scripts run in the order of their names. Ours is last, as the pool's may set up the network.
            format!(
                "MIME-Version: 1.0\nContent-Type: multipart/mixed; boundary=\"{boundary}\"\n\n\
                 --{boundary}\n{own}\n--{boundary}\n\
                 Content-Type: text/x-shellscript\nContent-Disposition: attachment; filename=\"zz-muster-join\"\n\n\
                 {script}\n--{boundary}--\n"
            )
        }
    };
    match whole.len() {
        ..=MAX_SIZE => Ok(whole),
        size => Err(format!("the user data would have {size} bytes with Muster's part, and a cloud takes {MAX_SIZE}")),
    }
}

/// Whether a pool's own user data can be combined with Muster's.
pub fn check_own(own: &str) -> Result<(), String> {
    match part(own)?.map_or(0, |part| part.len()) {
        size if size + OUR_ROOM > MAX_SIZE => Err(format!(
            "this user data takes {size} bytes, and {} are left beside Muster's own; `#include URL` can fetch more",
            MAX_SIZE - OUR_ROOM
        )),
        _ => Ok(()),
    }
}

/// With its headers. `None` if it is blank.
fn part(own: &str) -> Result<Option<String>, String> {
    let own = own.trim_start_matches('\u{feff}').trim_start();
    let head = own.lines().take_while(|line| !line.is_empty()).map(str::to_ascii_lowercase).collect::<Vec<_>>();
    let Some(first) = head.first() else { return Ok(None) };
    if BEGINNINGS.iter().any(|beginning| first.starts_with(beginning)) {
        if own.is_ascii() {
            return Ok(Some(format!("Content-Type: text/plain\n\n{own}")));
        }
        // cloud-init garbles any other character in a part that is not encoded.
        let lines = Vec::from_iter(own.as_bytes().chunks(57).map(|bytes| STANDARD.encode(bytes))).join("\n");
        return Ok(Some(format!(
            "Content-Type: text/plain; charset=\"utf-8\"\nContent-Transfer-Encoding: base64\n\n{lines}"
        )));
    }
    if head.iter().any(|line| line.starts_with("content-type:")) {
        // The line that begins a message in a mailbox, which some tools write, is no header.
        let envelope = own.split_once('\n').filter(|_| own.starts_with("From "));
        return Ok(Some(envelope.map_or(own, |(_, rest)| rest).to_owned()));
    }
    Err("cloud-init would ignore this user data: it must begin with #cloud-config, #! or MIME headers".to_owned())
}

#[cfg(test)]
mod tests {
    use muster_shared::blob::Hash;
    use muster_shared::token::Secret;

    use super::*;

    fn with(own: &str) -> Result<String, String> {
        let addresses = (0..8).map(|host| format!("[fd00:1111:2222:3333:4444:5555:6666:{host}]:7447").parse().unwrap());
        let token = JoinToken { addresses: addresses.collect(), ca: Hash([1; 32]), secret: Secret([2; 16]) };
        let agents = ["x86_64", "aarch64"].map(|arch| (arch.parse().unwrap(), Sha256::of(b"")));
        user_data(&token, &agents.into(), Some(own))
    }

    #[test]
    fn what_passes_the_check_fits_a_cloud_and_what_cloud_init_would_ignore_is_refused() {
        let of_size = |size| format!("#!{}", "x".repeat(size));
        let largest = (26 << 10..MAX_SIZE).take_while(|size| check_own(&of_size(*size)).is_ok()).last().unwrap();
        assert!(with(&of_size(largest)).unwrap().len() <= MAX_SIZE);
        assert!(with(&of_size(MAX_SIZE)).unwrap_err().contains("a cloud takes 32768"));
        assert!(
            check_own("packages: [hunter2]")
                .is_err_and(|why| why.contains("#cloud-config") && !why.contains("hunter2"))
        );
        assert!(with(" \n").unwrap().starts_with("#!/bin/sh\n"));
    }

    #[test]
    fn the_pools_own_text_cannot_end_its_part() {
        assert!(with("#!/bin/sh\n--=muster-0=--\n").unwrap().contains("boundary=\"=muster-1=\""));
    }
}
