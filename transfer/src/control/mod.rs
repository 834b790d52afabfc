//! The control channel: one QUIC connection for each pair of workers, and one stream for each room.

mod room;

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use self::room::Rooms;
use crate::connections::{QuicConfig, QuicConnections, Stream, Traffic};
use crate::protocol::{Ready, RoomId, ToDecode, ToPrefill};

/// A message from a peer. Every room ends with a final message from one side or the other. If the connection breaks,
/// the channel delivers one in the peer's name.
#[derive(Debug, PartialEq)]
pub enum Incoming {
    /// In a room that this worker opened.
    FromPrefill(RoomId, ToDecode),
    /// In a room that a peer opened.
    FromDecode(RoomId, ToPrefill),
}

/// One worker's end of every hand-off. No method blocks.
pub struct Control {
    state: Arc<ControlState>,
    runtime: tokio::runtime::Handle,
}

struct ControlState {
    connections: Arc<QuicConnections>,
    imports: Rooms<ToPrefill>,
    exports: Rooms<ToDecode>,
    next_export: AtomicU64,
    deliver: Box<dyn Fn(Incoming) + Send + Sync>,
}

impl Control {
    /// Binds the port and starts accepting, on the current tokio runtime.
    pub fn start(config: QuicConfig, deliver: impl Fn(Incoming) + Send + Sync + 'static) -> io::Result<Self> {
        let state = Arc::new(ControlState {
            connections: Arc::new(QuicConnections::bind(config, Traffic::Messages)?),
            imports: Rooms(Mutex::new(HashMap::new())),
            exports: Rooms(Mutex::new(HashMap::new())),
            next_export: AtomicU64::new(0),
            deliver: Box::new(deliver),
        });
        let accepting = Arc::clone(&state);
        let on_stream = move |_, stream| drop(tokio::spawn(Arc::clone(&accepting).serve_room(stream)));
        tokio::spawn(Arc::clone(&state.connections).accept(on_stream));
        Ok(Self { state, runtime: tokio::runtime::Handle::current() })
    }

    /// The address that peers connect to.
    pub fn address(&self) -> SocketAddr {
        self.state.connections.address()
    }

    /// Opens `room` with the worker at `peer`.
    pub fn open(&self, room: RoomId, peer: SocketAddr) {
        let (state, outgoing) = (Arc::clone(&self.state), self.state.imports.open(room));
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
                (state.deliver)(Incoming::FromPrefill(room, message));
            };
            let result = async { room::run(state.connections.open_stream(peer).await?, outgoing, deliver).await }.await;
            state.imports.close(room);
            if let Err(error) = result {
                deliver(ToDecode::Revoked(format!("the link to {peer} failed: {error}")));
            }
        });
    }

    /// Sends in a room that this worker opened. It does nothing once the room has ended.
    pub fn to_prefill(&self, room: RoomId, message: ToPrefill) {
        self.state.imports.send(room, message);
    }

    /// Sends in a room that a peer opened. It does nothing once the room has ended.
    pub fn to_decode(&self, room: RoomId, message: ToDecode) {
        match &message {
            ToDecode::Offer(_) => tracing::debug!(room = room.0, "pages offered"),
            ToDecode::Ready(Ready { pages, layers }) => tracing::debug!(room = room.0, ?pages, ?layers, "pages ready"),
            _ => {}
        }
        self.state.exports.send(room, message);
    }

    /// Tells every peer that this worker is stopping, so that none waits for a timeout.
    pub async fn close(&self) {
        self.state.connections.close().await;
    }
}

impl ControlState {
    async fn serve_room(self: Arc<Self>, stream: Stream) {
        let room = RoomId(self.next_export.fetch_add(1, Ordering::Relaxed));
        let deliver = |message| (self.deliver)(Incoming::FromDecode(room, message));
        let result = room::run(stream, self.exports.open(room), deliver).await;
        self.exports.close(room);
        if result.is_err() {
            deliver(ToPrefill::Cancel);
        }
    }
}
