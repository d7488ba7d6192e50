//! Shares out the members of a large group. Each waits for several syncs, which a disk can commit together.

use std::sync::Mutex;
use std::thread;

use crate::host::lock;
use crate::reconcile::member::Member;

const MOST_HELPERS: usize = 15;
const CHANGES_PER_HELPER: usize = 16;

/// In order, unless many of them change.
pub fn each(members: &mut [Member], work: &(dyn Fn(usize, &mut Member) + Sync)) {
    let helpers = members.iter().filter(|member| member.is_changing).count() / CHANGES_PER_HELPER;
    let queue = Mutex::new(members.iter_mut().enumerate());
    let next = || lock(&queue).next();
    let serve = || std::iter::from_fn(next).for_each(|(index, member)| work(index, member));
    thread::scope(|scope| {
        for _ in 0..helpers.min(MOST_HELPERS) {
            // Where no thread can be had, this one does it all.
            let _ = thread::Builder::new().spawn_scoped(scope, serve);
        }
        serve();
    });
}
