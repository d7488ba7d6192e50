//! Each thing that can be at a path, or on the way to it.

use ResourceState::{Converged, Failed};

use super::*;

/// Undoes a mount or a flag that would keep the root from being deleted.
struct Undo(String);

impl Drop for Undo {
    fn drop(&mut self) {
        let _ = std::process::Command::new("sh").args(["-c", &self.0]).status();
    }
}

#[tokio::test]
async fn the_directories_that_muster_made_go_with_their_last_file() {
    let mut node = Node::new();
    node.sh("mkdir srv");
    let (one, two) = (node.file("/srv/a/b/one", "1"), node.file("/srv/a/two", "2"));
    node.converge(&[&one]).await;
    node.converge(&[&one, &two]).await;
    assert_eq!([node.stat("/srv/a/b"), node.stat("/srv/a/two")], [(0o755, 0, 0), (0o644, 0, 0)]);
    node.converge(&[&two]).await;
    assert_eq!(node.sh("find srv"), "srv\nsrv/a\nsrv/a/two");
    node.converge(&[]).await;
    assert_eq!(node.sh("find srv var/lib/muster-agent/ledger"), "srv\nvar/lib/muster-agent/ledger");
}

#[tokio::test]
async fn a_file_can_become_a_directory_and_back_in_one_change() {
    let mut node = Node::new();
    let (file, inner) = (node.file("/conf", "flat"), node.file("/conf/part", "nested"));
    for wanted in [&file, &inner, &file] {
        node.converge(&[wanted]).await;
    }
    assert_eq!(node.read("/conf").unwrap(), "flat");
}

#[tokio::test]
async fn a_replaced_file_lends_its_attributes_and_comes_back_whole() {
    let mut node = Node::new();
    node.sh("echo old >f; chown 12:34 f; chmod 2750 f; touch -d @1000000 f; ln f twin");
    let set =
        |name, value| rustix::fs::setxattr(node.path("/f"), name, value, rustix::fs::XattrFlags::empty()).unwrap();
    set("user.note", b"kept".as_slice());
    set("trusted.of-the-content", b"dropped");
    let path = node.path("/f");
    let has = |name| rustix::fs::getxattr(&path, name, &mut [0; 16]).is_ok();

    let file = node.file("/f", "new");
    node.converge(&[&file]).await;
    assert_eq!((node.stat("/f"), has("user.note"), has("trusted.of-the-content")), ((0o2750, 12, 34), true, false));
    assert_eq!(node.read("/twin").unwrap(), "old\n", "a write went through a hard link");

    node.converge(&[&FileSpec { owner: "root".parse().ok(), group: "56".parse().ok(), ..file }]).await;
    assert_eq!(node.stat("/f"), (0o750, 0, 56));

    node.converge(&[]).await;
    assert_eq!((node.stat("/f"), has("trusted.of-the-content")), ((0o2750, 12, 34), true));
    assert_eq!(node.sh("cat f; stat -c %Y f; ls var/lib/muster-agent/originals"), "old\n1000000");
}

#[tokio::test]
async fn a_new_sensitive_file_is_for_its_owner_alone() {
    let mut node = Node::new();
    let (secret, plain) = (FileSpec { sensitive: true, ..node.file("/secret", "hush") }, node.file("/plain", "hello"));
    node.converge(&[&secret, &plain]).await;
    assert_eq!((node.stat("/secret").0, node.stat("/plain").0), (0o600, 0o644));
}

#[tokio::test]
async fn a_symlink_at_the_path_is_replaced_not_followed_and_comes_back() {
    let mut node = Node::new();
    node.sh("echo precious >real; ln -s real link; ln -s nowhere dangling; chown -h 12:34 link");
    node.converge(&[&node.file("/link", "a"), &node.file("/dangling", "b")]).await;
    assert_eq!(node.sh("find . -type l; cat real link dangling; test ! -e nowhere"), "precious\nab");
    node.converge(&[]).await;
    assert_eq!(node.sh("readlink link dangling; stat -c %u:%g link"), "real\nnowhere\n12:34");
}

#[tokio::test]
async fn what_is_no_file_is_left_alone_and_blocks_nothing_else() {
    let mut node = Node::new();
    node.sh("mkdir a; mkfifo b; mknod d c 1 3; ln -s a e; touch f; ln -s gone g; ln -s h h; ln -s var/lib i");
    let _socket = std::os::unix::net::UnixListener::bind(node.path("/c")).unwrap();
    let cases = [
        ("/a", "/a is a directory"),
        ("/b", "a FIFO"),
        ("/c", "a socket"),
        ("/d", "a device"),
        ("/e", "a symlink to a directory"),
        ("/f/x", "/f is not a directory"),
        ("/g/x", "/gone, which does not exist"),
        ("/h/x", "loop"),
        ("/i/muster-agent/x", "own state directory"),
        ("/var/lib/muster-agent/ledger/x.json", "own state directory"),
    ];
    let before = node.sh("stat -c '%n %F %i' ?");
    let files: Vec<_> = cases.iter().map(|(path, _)| *path).chain(["/zz"]).map(|path| node.file(path, "x")).collect();
    let outcome = node.apply(&Vec::from_iter(&files)).await;
    outcome.resources.iter().zip(cases).for_each(|(status, (_, why))| says(status, Failed, why));
    assert_eq!(outcome.resources[cases.len()].state, Converged);
    assert_eq!(node.sh("stat -c '%n %F %i' ?"), before);

    node.sh("rmdir a");
    node.until(|outcome| outcome.resources[0].state == Converged).await;
}

#[tokio::test]
async fn roots_symlinks_are_followed_and_lead_nowhere_outside_the_root() {
    let mut node = Node::new();
    node.sh("mkdir -p usr/lib run tmp; ln -s usr/lib lib; ln -s /run var/run; ln -s ../../../../../../tmp usr/up");
    node.converge(&[&node.file("/lib/a", "1"), &node.file("/var/run/new/b", "2"), &node.file("/usr/up/c", "3")]).await;
    assert_eq!(node.sh("cat usr/lib/a run/new/b tmp/c"), "123");
    node.converge(&[]).await;
    assert_eq!(node.sh("find usr/lib run tmp -mindepth 1"), "");
}

#[tokio::test]
async fn an_unprivileged_user_cannot_redirect_a_write() {
    let mut node = Node::new();
    node.sh("mkdir -p etc home/moved open sticky; chown 1000 home; chmod 777 open; chmod 1777 sticky
             for d in home home/moved open sticky; do ln -s /etc $d/link; done; chown -h 1000 home/link sticky/link");
    let files = ["home", "home/moved", "open", "sticky"].map(|at| node.file(&format!("/{at}/link/passwd"), "x"));
    let outcome = node.apply(&files.each_ref()).await;
    assert_eq!(outcome.resources.len(), 4);
    outcome.resources.iter().for_each(|status| says(status, Failed, "an unprivileged user could have placed"));

    // Nor later, by swapping a directory that holds a managed file, whether for a repair or for the removal.
    node.converge(&[&node.file("/home/app/passwd", "x")]).await;
    node.sh("echo real >etc/passwd; mv home/app home/aside; ln -s /etc home/app; chown -h 1000 home/app");
    node.until(|outcome| states(outcome) == [Failed]).await;
    assert_eq!(states(&node.apply(&[]).await), [Failed]);
    assert_eq!(node.read("/etc/passwd").unwrap(), "real\n");
}

#[tokio::test]
async fn what_the_kernel_will_not_replace_is_reported_and_leaves_no_draft() {
    let mut node = Node::new();
    let _undo = Undo(format!("cd {}; chattr -i d/fixed; umount d/bound full other ro", node.root.path().display()));
    node.sh("mkdir d full other ro; echo old | tee d/bound d/fixed d/source; mount --bind d/source d/bound
             chattr +i d/fixed; mount -t tmpfs -o ro none ro; mount -t tmpfs none other; mount -t tmpfs -o size=4k none full
             echo old | tee other/f full/f");
    let files = ["/d/bound", "/d/fixed", "/full/f", "/other/f", "/ro/new/f"].map(|path| node.file(path, "new"));
    let statuses = node.apply(&files.each_ref()).await.resources;
    says(&statuses[0], Failed, "mount point");
    says(&statuses[1], Failed, "immutable");
    says(&statuses[2], Failed, "No space left");
    assert_eq!(statuses[3].state, Converged);
    says(&statuses[4], Failed, "Read-only");
    assert_eq!(node.sh("cat d/bound d/fixed full/f other/f; find . -name '.muster*'"), "old\nold\nold\nnew");
}

#[tokio::test]
async fn a_directory_never_shows_a_name_but_the_files_own() {
    use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};

    let mut node = Node::new();
    node.sh("mkdir conf.d");
    let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC).unwrap();
    inotify.add_watch(&node.path("/conf.d"), AddWatchFlags::IN_CREATE | AddWatchFlags::IN_MOVED_TO).unwrap();
    for content in ["first", "second"] {
        node.converge(&[&FileSpec { validate: Some(shell("test -s {path}")), ..node.file("/conf.d/a", content) }])
            .await;
    }
    let names: Vec<_> = inotify.read_events().unwrap().into_iter().map(|event| event.name.unwrap()).collect();
    assert_eq!(names, ["a", "a"]);
}

#[tokio::test]
async fn a_user_whom_an_acl_lets_into_a_directory_cannot_redirect_a_write() {
    let mut node = Node::new();
    node.sh("mkdir -m 775 plain shared; mkdir target; ln -s /target plain/link; ln -s /target shared/link");
    // The kernel's form of `setfacl -m u:1234:rwx`: a version, then the tag, rights and ID of each entry.
    let entries =
        [(0x01u16, 7u16, u32::MAX), (0x02, 7, 1234), (0x04, 5, u32::MAX), (0x10, 7, u32::MAX), (0x20, 5, u32::MAX)];
    let mut acl = 2u32.to_le_bytes().to_vec();
    for (tag, rights, id) in entries {
        acl.extend([&tag.to_le_bytes()[..], &rights.to_le_bytes(), &id.to_le_bytes()].concat());
    }
    rustix::fs::setxattr(node.path("/shared"), crate::host::shape::ACL, &acl, rustix::fs::XattrFlags::empty()).unwrap();

    let outcome = node.apply(&[&node.file("/plain/link/a", "x"), &node.file("/shared/link/b", "x")]).await;
    says(&outcome.resources[1], ResourceState::Failed, "an unprivileged user could have placed");
    assert_eq!(node.sh("ls target"), "a");
}
