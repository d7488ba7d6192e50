//! The format of each kind of record. `engine/tests/stored/` has a sample of each, which every later build must open.
//!
//! | Change | What it takes |
//! |---|---|
//! | A field that an older build may drop | A default for it |
//! | Any other change to a record | A higher number, and a [`Stored::from_json`] that also reads the lower ones |
//! | A new kind of record | Nothing: an older build leaves it in the store and in backups, unread |
//! | One that an older build must not pass over | A higher number for [`Control`], which each start reads and writes |

use muster_shared::durable::Stored;

use super::{
    AgentBinary, ApiToken, Control, Event, ExportedKind, FloatingRecord, Holder, MachineRecord, Missed, NamedSecret,
    Node, Notice, OpenTrials, Recovery, Revision, Rollout, Roster, Secret, ServerRecord, Token, Tombstone, Transit,
    Withheld,
};

macro_rules! formats {
    ($($type:ty: $format:literal,)*) => {$(impl Stored for $type { const FORMAT: u32 = $format; })*};
}

formats! {
    Control: 1,
    Transit: 1,
    Node: 1,
    Tombstone: 1,
    MachineRecord: 1,
    ServerRecord: 1,
    Roster: 1,
    FloatingRecord: 1,
    Revision: 1,
    Rollout: 1,
    AgentBinary: 1,
    Token: 1,
    ApiToken: 1,
    Secret: 1,
    NamedSecret: 1,
    ExportedKind: 1,
    OpenTrials: 1,
    Recovery: 1,
    Withheld: 1,
    Event: 1,
    Notice: 1,
    Missed: 1,
    Holder: 1,
}
