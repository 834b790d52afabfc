//! Chooses and starts a rank's transports.

use crate::fallback::FallbackTransport;
use crate::pipes::PipeTransport;
use crate::protocol::TransportKind;
use crate::quic::Quic;
use crate::rdma::{RdmaOptions, RdmaTransport};
use crate::tcp::Tcp;
use crate::{Transport, TransportConfig, shm};

/// Which transports a rank runs.
#[derive(Clone, Debug, Default)]
pub struct TransportChoice {
    /// Run only this transport. Otherwise each read takes the first of shared memory, RDMA and TCP that works between
    /// the two ends.
    pub only: Option<TransportKind>,
    /// Setting any RDMA option means that RDMA is expected, so its absence becomes an error.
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
        let asks_for_rdma = self.rdma != RdmaOptions::default();
        if let Some(kind) = self.only {
            return Ok(Box::new(FallbackTransport::new(vec![start(kind)?])));
        }
        let mut transports = Vec::from_iter(start(TransportKind::Shm).inspect_err(|error| tracing::info!("{error}")));
        match start(TransportKind::Rdma) {
            Ok(rdma) => transports.push(rdma),
            Err(error) if asks_for_rdma => return Err(error),
            Err(error) if transports.is_empty() => tracing::info!("KV pages travel over TCP: {}", error.reason),
            Err(error) => tracing::info!("between hosts, KV pages travel over TCP: {}", error.reason),
        }
        transports.push(start(TransportKind::Tcp)?);
        Ok(Box::new(FallbackTransport::new(transports)))
    }

    fn start_one(&self, kind: TransportKind, config: TransportConfig) -> Result<Box<dyn Transport>, String> {
        fn boxed(started: Result<impl Transport + 'static, impl ToString>) -> Result<Box<dyn Transport>, String> {
            started.map(|transport| Box::new(transport) as _).map_err(|error| error.to_string())
        }
        match kind {
            TransportKind::Tcp => boxed(PipeTransport::start(config, Tcp::listen)),
            TransportKind::Quic => boxed(PipeTransport::start(config, Quic::listen)),
            TransportKind::Rdma => boxed(RdmaTransport::start(config, self.rdma.clone())),
            TransportKind::Shm => boxed(shm::start(config)),
        }
    }
}
