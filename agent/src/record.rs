//! The JSON files of the state directory.

use muster_shared::durable::Stored;

use crate::layout::Layout;

/// Something stored under a fixed name in the state directory.
pub trait Record: Stored {
    const FILE: &str;

    fn read(layout: &Layout) -> std::io::Result<Option<Self>> {
        Self::load(&layout.state(Self::FILE))
    }

    fn write(&self, layout: &Layout) -> std::io::Result<()> {
        self.save(&layout.state(Self::FILE))
    }
}

macro_rules! record {
    ($type:ty, $file:literal) => {
        impl muster_shared::durable::Stored for $type {
            const FORMAT: u32 = 1;
        }

        impl $crate::record::Record for $type {
            const FILE: &str = $file;
        }
    };
}
pub(crate) use record;
