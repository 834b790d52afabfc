//! The placeholder for the RDMA transport in a build without the cargo feature `rdma`.

use std::io;

use baton_hicache::{PageId, PerGroup};

use super::{PortChoice, RdmaOptions};
use crate::protocol::{Endpoint, ExportId, RoomId};
use crate::{Read, ReadDone, Transport, TransportConfig};

/// It cannot be constructed in this build.
pub enum RdmaTransport {}

impl RdmaTransport {
    /// Always fails, with an error that says how to build with RDMA.
    pub fn start(_: TransportConfig, _: RdmaOptions) -> io::Result<Self> {
        Err(not_built())
    }

    /// Always fails, like [`Self::start`].
    pub fn probe(_: &RdmaOptions) -> io::Result<Vec<PortChoice>> {
        Err(not_built())
    }
}

fn not_built() -> io::Error {
    io::Error::new(io::ErrorKind::Unsupported, "this build has no RDMA support: build with `--features rdma`")
}

impl Transport for RdmaTransport {
    fn endpoints(&self) -> Vec<Endpoint> {
        match *self {}
    }

    fn grant(&self, _: ExportId, _: PerGroup<Vec<PageId>>) {}

    fn revoke(&self, _: ExportId, _: Box<dyn FnOnce() + Send>) {}

    fn read(&self, _: Read, _: ReadDone) {}

    fn fence(&self, _: RoomId) {}
}
