//! `[[packages]]`, `[[services]]`, `[[sysctls]]` and `[[firewall]]`.

use super::reader::Table;
use super::selector::Selectable;
use crate::fleet::host::Host;

pub fn host(_root: &Table<'_>, _selectable: &Selectable<'_>) -> Host {
    Host::default()
}
