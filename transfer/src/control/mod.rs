//! The control channel: one QUIC connection for each pair of workers, and one stream for each room.

mod room;

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use self::room::Rooms;
use crate::links::{Links, Stream, Traffic};
use crate::protocol::{Ready, RoomId, ToDecode, ToPrefill};
use crate::{ClusterSecret, Format};

/// What a control channel is started with.
#[derive(Clone, Debug)]
pub struct ControlConfig {
    /// The UDP address that it listens on and dials from.
    pub bind: SocketAddr,
    /// Proved on every connection.
    pub secret: ClusterSecret,
    /// Compared on every connection.
    pub format: Format,
    /// A peer that is silent for this long is dead. Live peers send keep-alives.
    pub silence: Duration,
}

/// A message from a peer. Every room ends with a message that ends it, from one side or the other: if the link breaks,
/// the channel makes one up.
#[derive(Debug, PartialEq)]
pub enum Incoming {
    /// In a room that this worker opened.
    FromPrefill(RoomId, ToDecode),
    /// In a room that a peer opened.
    FromDecode(RoomId, ToPrefill),
}

/// One worker's end of every hand-off. No method blocks.
pub struct Control {
    shared: Arc<Shared>,
    runtime: tokio::runtime::Handle,
}

struct Shared {
    links: Arc<Links>,
    imports: Rooms<ToPrefill>,
    exports: Rooms<ToDecode>,
    next_export: AtomicU64,
    deliver: Box<dyn Fn(Incoming) + Send + Sync>,
}

impl Control {
    /// Binds the port and starts accepting, on the current tokio runtime.
    pub fn start(config: ControlConfig, deliver: impl Fn(Incoming) + Send + Sync + 'static) -> io::Result<Self> {
        let shared = Arc::new(Shared {
            links: Arc::new(Links::bind(config, Traffic::Messages)?),
            imports: Rooms(Mutex::new(HashMap::new())),
            exports: Rooms(Mutex::new(HashMap::new())),
            next_export: AtomicU64::new(0),
            deliver: Box::new(deliver),
        });
        let hosting = Arc::clone(&shared);
        let host = move |_, stream| drop(tokio::spawn(Arc::clone(&hosting).host_room(stream)));
        tokio::spawn(Arc::clone(&shared.links).accept(host));
        Ok(Self { shared, runtime: tokio::runtime::Handle::current() })
    }

    /// Where peers dial.
    pub fn address(&self) -> SocketAddr {
        self.shared.links.address()
    }

    /// Opens `room` with the worker at `peer`.
    pub fn open(&self, room: RoomId, peer: SocketAddr) {
        let (shared, outgoing) = (Arc::clone(&self.shared), self.shared.imports.open(room));
        self.runtime.spawn(async move {
            let deliver = |mut message: ToDecode| {
                if let ToDecode::Offer(offer) = &mut message {
                    let endpoints = offer.holders.iter_mut().flat_map(|holder| &mut holder.endpoints);
                    let unnamed = endpoints.filter(|endpoint| endpoint.address.ip().is_unspecified());
                    unnamed.for_each(|endpoint| endpoint.address.set_ip(peer.ip()));
                }
                if matches!(message, ToDecode::Intact) {
                    tracing::debug!(room = room.0, "pages confirmed");
                }
                (shared.deliver)(Incoming::FromPrefill(room, message));
            };
            let result = async { room::run(shared.links.open_stream(peer).await?, outgoing, deliver).await }.await;
            shared.imports.close(room);
            if let Err(error) = result {
                deliver(ToDecode::Revoked(format!("the link to {peer} failed: {error}")));
            }
        });
    }

    /// Sends in a room that this worker opened. It does nothing once the room has ended.
    pub fn to_prefill(&self, room: RoomId, message: ToPrefill) {
        self.shared.imports.send(room, message);
    }

    /// Sends in a room that a peer opened. It does nothing once the room has ended.
    pub fn to_decode(&self, room: RoomId, message: ToDecode) {
        match &message {
            ToDecode::Offer(_) => tracing::debug!(room = room.0, "pages offered"),
            ToDecode::Ready(Ready { pages, layers }) => tracing::debug!(room = room.0, ?pages, ?layers, "pages ready"),
            _ => {}
        }
        self.shared.exports.send(room, message);
    }

    /// Tells every peer that this worker is going, so that none waits for it.
    pub async fn close(&self) {
        self.shared.links.close().await;
    }
}

impl Shared {
    async fn host_room(self: Arc<Self>, stream: Stream) {
        let room = RoomId(self.next_export.fetch_add(1, Ordering::Relaxed));
        let deliver = |message| (self.deliver)(Incoming::FromDecode(room, message));
        let result = room::run(stream, self.exports.open(room), deliver).await;
        self.exports.close(room);
        if result.is_err() {
            deliver(ToPrefill::Cancel);
        }
    }
}
