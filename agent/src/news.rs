//! Wakes those who watch a value only when it has changed.

use tokio::sync::watch;

pub fn publish<T: PartialEq>(sender: &watch::Sender<T>, value: T) {
    sender.send_if_modified(|known| std::mem::replace(known, value) != *known);
}
