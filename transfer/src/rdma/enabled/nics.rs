//! A rank's NICs, with its arenas registered on each of them once.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use baton_hicache::{Exposure, KvMemory, PerGroup};

use super::verbs::{Device, Region, library};
use crate::rdma::{Gpu, PciSlot, Port, PortChoice, RdmaOptions, ports};

pub struct Nics {
    pub devices: Vec<Arc<Device>>,
    pub arenas: PerGroup<Arena>,
}

pub struct Arena {
    /// The memory region on each device, or `None` if the arena is staged. Declared before `memory`, which must outlive
    /// the regions.
    pub regions: Option<Vec<Region>>,
    pub memory: Arc<dyn KvMemory>,
}

/// Opens the ports that `options` choose for a rank on `gpu`.
pub fn open(options: &RdmaOptions, gpu: Option<&Gpu>) -> io::Result<Vec<Arc<Device>>> {
    let ports = ports();
    if !ports.is_empty() {
        // Loaded here, so that a missing library is reported once and not for every port.
        library()?;
    }
    let try_open = |port: &Port| Device::try_open(&port.device).map_err(|error| error.to_string());
    let choices =
        options.choose(&ports, gpu, &try_open).map_err(|fault| io::Error::new(io::ErrorKind::NotFound, fault))?;
    let open = |choice: PortChoice| {
        let port = choice.port.to_string();
        Device::open(choice).map_err(|error| io::Error::new(error.kind(), format!("{port}: {error}")))
    };
    choices.into_iter().map(open).collect()
}

impl Nics {
    pub fn new(options: &RdmaOptions, memory: &PerGroup<Arc<dyn KvMemory>>) -> io::Result<Self> {
        let place = memory.iter().find_map(|arena| arena.gpu());
        let gpu = place.map(|place| Gpu { ordinal: place.ordinal, slot: PciSlot::at(&place.pci_address) });
        let devices = open(options, gpu.as_ref())?;
        let arenas = memory.iter().map(|memory| Arena::new(&devices, Arc::clone(memory))).collect::<io::Result<_>>()?;
        Ok(Self { devices, arenas })
    }

    pub fn stages(&self) -> bool {
        self.arenas.iter().any(|arena| arena.regions.is_none())
    }
}

impl Arena {
    fn new(devices: &[Arc<Device>], memory: Arc<dyn KvMemory>) -> io::Result<Self> {
        let bytes = memory.pages() * memory.layout().page_bytes();
        let register = |address, dma_buf: Option<BorrowedFd<'_>>| -> io::Result<Vec<Region>> {
            // SAFETY: the address is that of `memory`, which the arena drops after the regions.
            devices.iter().map(|device| unsafe { device.register(address, bytes, dma_buf) }).collect()
        };
        let regions = match memory.exposure() {
            // The rank has no layer in this group, so nothing is ever read from it or into it.
            _ if bytes == 0 => Some(Vec::new()),
            Exposure::Staged => None,
            Exposure::Host(address) => Some(register(address, None).map_err(|error| {
                let advice = "raise the locked-memory limit (ulimit -l unlimited) or lower --max-total-tokens";
                let what = format!("a KV pool of {} MiB cannot be pinned for each RDMA port", bytes.div_ceil(1 << 20));
                io::Error::new(error.kind(), format!("{what} ({error}): {advice}"))
            })?),
            Exposure::Device { address, dma_buf } => dma_buf
                .and_then(|file| register(address, Some(file.as_fd())).ok())
                .map_or_else(|| register(address, None), Ok)
                .inspect_err(|error| {
                    let why = "the NIC can reach the GPU neither by dma-buf nor by nvidia-peermem";
                    tracing::warn!("KV pages are staged through host memory: {why} ({error})");
                })
                .ok(),
        };
        Ok(Self { regions, memory })
    }
}

impl std::fmt::Display for Nics {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let ports: Vec<String> = self.devices.iter().map(|device| device.choice.to_string()).collect();
        write!(f, "{}, {}", ports.join(" and "), if self.stages() { "staged" } else { "zero-copy" })
    }
}
