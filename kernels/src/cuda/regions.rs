//! Memory for many small matrices. The driver rounds an allocation up to 2 MiB, which is as much as a quantized expert takes.

use std::sync::Arc;

use super::driver::{Address, Context, DeviceMemory, Result};

/// What the driver's own allocations have.
const ALIGNMENT: usize = 256;
/// A new allocation has room for this share of all before it, so that the last one wastes little.
const GROWTH_SHARE: usize = 32;
const MOST_GROWTH_BYTES: usize = 256 << 20;

/// A part of an allocation, which lasts as long as any of its parts.
pub(super) struct Region {
    memory: Arc<DeviceMemory>,
    offset: usize,
    pub bytes: usize,
}

impl Region {
    pub fn address(&self) -> Address {
        self.memory.address().plus(self.offset)
    }
}

impl From<DeviceMemory> for Region {
    fn from(memory: DeviceMemory) -> Self {
        Self { bytes: memory.bytes, memory: Arc::new(memory), offset: 0 }
    }
}

#[derive(Default)]
pub(super) struct Regions {
    /// What is left of the last allocation.
    rest: Option<Region>,
    taken_bytes: usize,
}

impl Regions {
    pub fn take(&mut self, context: &Arc<Context>, bytes: usize) -> Result<Region> {
        let aligned = bytes.max(1).next_multiple_of(ALIGNMENT);
        let rest = match self.rest.take().filter(|rest| rest.bytes >= aligned) {
            Some(rest) => rest,
            None => {
                let count = ((self.taken_bytes / GROWTH_SHARE).min(MOST_GROWTH_BYTES) / aligned).max(1);
                DeviceMemory::new(context, count * aligned, "the weights")?.into()
            }
        };
        let Region { memory, offset, bytes: room } = rest;
        self.rest = Some(Region { memory: memory.clone(), offset: offset + aligned, bytes: room - aligned });
        self.taken_bytes += aligned;
        Ok(Region { memory, offset, bytes })
    }
}
