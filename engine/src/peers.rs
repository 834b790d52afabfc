//! Starts the control channel and the KV transport, over which a worker talks to other workers.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use baton_hicache::{KvMemory, PerGroup};
use baton_scheduler::Event;
use baton_transfer::protocol::{Endpoint, Holder};
use baton_transfer::{
    ClusterSecret, Control, Format, Incoming, QuicConfig, Transport, TransportChoice, TransportConfig,
};

use crate::EngineError;

/// A peer that sends not even a keep-alive for this long is dead.
const PEER_IDLE_TIMEOUT: Duration = Duration::from_secs(2);

/// A worker's settings for talking to other workers.
#[derive(Clone, Debug)]
pub struct PeerConfig {
    /// How long a hand-off may stall.
    pub timeout: Duration,
    /// The address that the control and KV ports bind.
    pub host: IpAddr,
    /// The address that peers are told, if it is not `host`.
    pub advertised_host: Option<IpAddr>,
    /// UDP ports to try for the control channel, in order. 0 is any.
    pub control_ports: Vec<u16>,
    /// Which transport moves KV pages.
    pub transport: TransportChoice,
    /// The secret that peers must prove they know.
    pub secret: ClusterSecret,
}

impl PeerConfig {
    /// The address that peers are told for a socket that is bound to `bound`.
    pub(crate) fn advertised(&self, bound: SocketAddr) -> SocketAddr {
        SocketAddr::new(self.advertised_host.unwrap_or(self.host), bound.port())
    }

    /// Adjusts the addresses for a rank that is not on the leader's host. `own` is the rank's address as that host sees
    /// it. Peers cannot reach the rank at loopback, and they would take an unspecified address for the leader's.
    pub(crate) fn move_to(&mut self, own: IpAddr) {
        if self.host.is_loopback() {
            self.host = own;
        } else if self.host.is_unspecified() {
            self.advertised_host.get_or_insert(own);
        }
    }

    /// Binds the first free control port. `on_event` gets each message from a peer.
    pub(crate) fn start_control(
        &self,
        format: &Format,
        on_event: impl Fn(Event) + Clone + Send + Sync + 'static,
    ) -> Result<Control, EngineError> {
        let start_on = |&port: &u16| {
            let (bind, on_event) = (SocketAddr::new(self.host, port), on_event.clone());
            let deliver = move |incoming| {
                on_event(match incoming {
                    Incoming::FromPrefill(room, message) => Event::FromPrefill(room, message),
                    Incoming::FromDecode(room, message) => Event::FromDecode(room, message),
                });
            };
            let control = QuicConfig {
                bind,
                secret: self.secret.clone(),
                format: format.clone(),
                idle_timeout: PEER_IDLE_TIMEOUT,
            };
            Control::start(control, deliver).map_err(|cause| EngineError::Listen {
                purpose: "hand-offs",
                address: bind,
                cause,
            })
        };
        let (last, preferred) = self.control_ports.split_last().unwrap_or((&0, &[]));
        preferred.iter().find_map(|port| start_on(port).ok()).map_or_else(|| start_on(last), Ok)
    }

    /// Starts a rank's transport. Also returns its endpoints and layouts, which offers give to readers.
    pub(crate) fn start_transport(
        &self,
        memory: &PerGroup<Arc<dyn KvMemory>>,
    ) -> Result<(Box<dyn Transport>, Holder), EngineError> {
        let bind = SocketAddr::new(self.host, 0);
        let config =
            TransportConfig { bind, secret: self.secret.clone(), memory: memory.clone(), timeout: self.timeout };
        let transport = self.transport.start(&config)?;
        for Endpoint { kind, address } in transport.endpoints() {
            tracing::info!("serving KV pages over {kind} at {address}");
        }
        let advertised = |endpoint: Endpoint| Endpoint { address: self.advertised(endpoint.address), ..endpoint };
        let holder = Holder {
            endpoints: transport.endpoints().into_iter().map(advertised).collect(),
            layouts: memory.iter().map(|arena| arena.layout().clone()).collect(),
        };
        Ok((transport, holder))
    }
}
