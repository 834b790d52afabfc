//! Pages over RDMA: the reader's NIC takes them straight from the holder's arena, over reliable connections.
//!
//! Ports are listed and chosen from sysfs in every build. Moving bytes needs the cargo feature `rdma`.

#[cfg(not(feature = "rdma"))]
mod absent;
mod options;
mod ports;
#[cfg(feature = "rdma")]
mod present;

#[cfg(not(feature = "rdma"))]
pub use absent::RdmaTransport;
pub use options::{Choice, Devices, Gpu, RdmaOptions};
pub use ports::{Gid, Port, Slot, ports};
#[cfg(feature = "rdma")]
pub use present::RdmaTransport;

/// Whether this build has the cargo feature `rdma`.
pub const IS_BUILT: bool = cfg!(feature = "rdma");
