//! Which transports a rank runs, and starting them.

use crate::pipes::PipeTransport;
use crate::protocol::TransportKind;
use crate::quic::Quic;
use crate::ranked::Ranked;
use crate::rdma::{RdmaOptions, RdmaTransport};
use crate::tcp::Tcp;
use crate::{Transport, TransportConfig};

/// Which transports a rank runs.
#[derive(Clone, Debug, Default)]
pub struct TransportChoice {
    /// This one alone. Without it: RDMA where both ends have it, and otherwise TCP.
    pub only: Option<TransportKind>,
    /// Setting any of these says that RDMA is expected, so that its absence is an error.
    pub rdma: RdmaOptions,
}

/// A transport that was asked for cannot work here.
#[derive(Debug, thiserror::Error)]
#[error("the {kind} transport cannot start: {reason}")]
pub struct StartError {
    kind: TransportKind,
    reason: String,
}

impl TransportChoice {
    /// Binds a port for each transport and starts serving. Dropping the result closes the ports and cuts every link.
    pub fn start(&self, config: &TransportConfig) -> Result<Box<dyn Transport>, StartError> {
        let start = |kind| self.start_one(kind, config.clone()).map_err(|reason| StartError { kind, reason });
        let asks_for_rdma = !self.rdma.devices.is_empty() || self.rdma.port.or(self.rdma.gid_index).is_some();
        let transports = match self.only {
            Some(kind) => vec![start(kind)?],
            None if asks_for_rdma => vec![start(TransportKind::Rdma)?, start(TransportKind::Tcp)?],
            None => {
                let rdma = start(TransportKind::Rdma);
                let rdma = rdma.inspect_err(|error| tracing::info!("KV pages travel over TCP: {}", error.reason));
                rdma.into_iter().chain([start(TransportKind::Tcp)?]).collect()
            }
        };
        Ok(Box::new(Ranked::new(transports)))
    }

    fn start_one(&self, kind: TransportKind, config: TransportConfig) -> Result<Box<dyn Transport>, String> {
        fn boxed(started: Result<impl Transport + 'static, impl ToString>) -> Result<Box<dyn Transport>, String> {
            started.map(|transport| Box::new(transport) as _).map_err(|error| error.to_string())
        }
        match kind {
            TransportKind::Tcp => boxed(PipeTransport::start(config, Tcp::listen)),
            TransportKind::Quic => boxed(PipeTransport::start(config, Quic::listen)),
            TransportKind::Rdma => boxed(RdmaTransport::start(config, self.rdma.clone())),
        }
    }
}
