//! The Debian image that every host starts from.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use muster_shared::blob::Hash;

const CACHE: &str = "/var/cache/muster-lab";
const SUITE: &str = "bookworm";
/// tcsh stands for login shells that are not POSIX.
const PACKAGES: &str = "ca-certificates,createrepo-c,curl,dbus,dnf,dnf-plugins-core,haproxy,hostname,iproute2,\
                        iputils-ping,keepalived,nftables,openssh-server,procps,python3,rpm,sudo,systemd,systemd-sysv,tcsh";

/// Builds it once for each list of packages, which takes a minute or two.
pub fn get_or_build() -> PathBuf {
    let image = Path::new(CACHE).join(format!("{SUITE}-{:.12}", Hash::of(PACKAGES.as_bytes())));
    fs::create_dir_all(CACHE).unwrap();
    let lock = File::create(image.with_extension("lock")).unwrap();
    lock.lock().unwrap();
    if !image.exists() {
        eprintln!("building the lab's image in {}", image.display());
        let draft = image.with_extension("draft");
        // In a mount namespace of its own, a build that is killed leaves nothing mounted in the draft.
        let mut build = Command::new("unshare");
        build.args(["--mount", "mmdebstrap", "--quiet", "--variant=apt", &format!("--include={PACKAGES}"), SUITE]);
        let _ = fs::remove_dir_all(&draft);
        let output = build.arg(&draft).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "cannot build the lab's image; scripts/test installs what it takes:\n{said}");
        fs::rename(&draft, &image).unwrap();
    }
    image
}
