//! What a build without the cargo feature `rdma` has in place of the transport.

use std::io;

use baton_hicache::{PageId, PerGroup};

use super::{Choice, RdmaOptions};
use crate::protocol::{Endpoint, ExportId, RoomId};
use crate::{Read, ReadDone, Transport, TransportConfig};

/// This build has none.
pub enum RdmaTransport {}

impl RdmaTransport {
    /// Says how to get a build that has one.
    pub fn start(_: TransportConfig, _: RdmaOptions) -> io::Result<Self> {
        Err(absent())
    }

    /// As [`Self::start`].
    pub fn probe(_: &RdmaOptions) -> io::Result<Vec<Choice>> {
        Err(absent())
    }
}

fn absent() -> io::Error {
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
