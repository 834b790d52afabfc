//! The RDMA transport: the reader's NIC takes pages straight from the holder's arena, over reliable connections.
//!
//! Ports are listed and chosen from sysfs in every build. Moving bytes needs the cargo feature `rdma`.

#[cfg(not(feature = "rdma"))]
mod disabled;
#[cfg(feature = "rdma")]
mod enabled;
mod options;
mod ports;

#[cfg(not(feature = "rdma"))]
pub use disabled::RdmaTransport;
#[cfg(feature = "rdma")]
pub use enabled::RdmaTransport;
pub use options::{Devices, Gpu, PortChoice, RdmaOptions};
pub use ports::{Gid, PciSlot, Port, ports};

/// Whether this build has the cargo feature `rdma`.
pub const IS_BUILT: bool = cfg!(feature = "rdma");
