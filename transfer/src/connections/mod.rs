//! QUIC connections between workers: dialled once, authenticated, and checked for format.

mod endpoint;

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use quinn::{Connection, ConnectionError, Endpoint};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

pub use self::endpoint::Traffic;
use crate::secret::Side;
use crate::{ClusterSecret, Format, codec};

/// UDP has no refused connection, so this is how long it takes to learn that nobody is listening.
const DIAL_TIMEOUT: Duration = Duration::from_millis(1500);
/// How long rooms wait for a peer that did not answer its last dial. The dial continues in the background.
const REDIAL_TIMEOUT: Duration = Duration::from_millis(50);
/// How long after its last dial an unresponsive peer is remembered.
const SILENT_PEER_MEMORY: Duration = Duration::from_secs(3600);

/// The settings of a QUIC endpoint: the control channel's, or the QUIC transport's.
#[derive(Clone, Debug)]
pub struct QuicConfig {
    /// The UDP address that it listens on and dials from.
    pub bind: SocketAddr,
    /// The secret that both ends of every connection must prove.
    pub secret: ClusterSecret,
    /// The format that both ends of every connection must have.
    pub format: Format,
    /// A peer that is silent for this long is dead. Live peers send keep-alives.
    pub idle_timeout: Duration,
}

/// The first frame in each direction. Its encoding is the same in every version, so that any two versions can name
/// their difference.
#[derive(Serialize, Deserialize)]
pub struct Hello {
    pub proof: [u8; 32],
    pub format: Format,
}

pub type Stream = (quinn::SendStream, quinn::RecvStream);

/// One connection attempt. Every room that waits for it shares its outcome.
#[derive(Clone)]
struct Dial {
    began: Instant,
    /// Whether the previous dial to this peer timed out.
    is_redial: bool,
    outcome: watch::Receiver<Option<io::Result<Connection>>>,
}

impl Dial {
    /// Whether the dial is in progress, or gave a connection that is still open.
    fn is_alive(&self) -> bool {
        self.outcome.borrow().as_ref().is_none_or(|it| it.as_ref().is_ok_and(|link| link.close_reason().is_none()))
    }

    fn had_no_answer(&self) -> bool {
        matches!(&*self.outcome.borrow(), Some(Err(error)) if error.kind() == io::ErrorKind::TimedOut)
    }

    async fn connection(mut self) -> io::Result<Connection> {
        let deadline = self.began + if self.is_redial { REDIAL_TIMEOUT } else { 2 * DIAL_TIMEOUT };
        let outcome = timeout_at(deadline, self.outcome.wait_for(Option::is_some)).await;
        match outcome.ok().and_then(Result::ok).as_deref() {
            Some(Some(Ok(connection))) => Ok(connection.clone()),
            Some(Some(Err(error))) => Err(io::Error::other(error.to_string())),
            _ => Err(io::Error::other("it did not answer when it was last dialled")),
        }
    }
}

/// A QUIC endpoint, with at most one outgoing connection to each peer.
pub struct QuicConnections {
    config: QuicConfig,
    endpoint: Endpoint,
    address: SocketAddr,
    dials: Mutex<HashMap<SocketAddr, Dial>>,
}

impl QuicConnections {
    pub fn bind(config: QuicConfig, traffic: Traffic) -> io::Result<Self> {
        let endpoint = endpoint::bind(config.bind, config.idle_timeout, traffic)?;
        Ok(Self { address: endpoint.local_addr()?, config, endpoint, dials: Mutex::default() })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub async fn close(&self) {
        self.endpoint.close(0u32.into(), b"the worker is stopping");
        let _ = tokio::time::timeout(Duration::from_millis(100), self.endpoint.wait_idle()).await;
    }

    pub async fn open_stream(self: &Arc<Self>, peer: SocketAddr) -> io::Result<Stream> {
        Ok(self.live_dial(peer).connection().await?.open_bi().await?)
    }

    /// Returns the live dial to `peer`, and starts one if there is none.
    fn live_dial(self: &Arc<Self>, peer: SocketAddr) -> Dial {
        let mut dials = self.dials.lock().unwrap();
        let last = dials.get(&peer);
        if let Some(dial) = last.filter(|dial| dial.is_alive()) {
            return dial.clone();
        }
        let (connections, (sender, outcome)) = (Arc::clone(self), watch::channel(None));
        tokio::spawn(async move { sender.send(Some(within(DIAL_TIMEOUT, connections.dial(peer)).await)).is_ok() });
        let dial = Dial { began: Instant::now(), is_redial: last.is_some_and(Dial::had_no_answer), outcome };
        dials.retain(|_, dial| dial.is_alive() || dial.had_no_answer() && dial.began.elapsed() < SILENT_PEER_MEMORY);
        dials.insert(peer, dial.clone());
        dial
    }

    async fn dial(&self, peer: SocketAddr) -> io::Result<Connection> {
        let connection = self.endpoint.connect(peer, endpoint::SERVER_NAME).map_err(io::Error::other)?.await?;
        let challenge = endpoint::channel_binding(&connection)?;
        let (mut send, mut receive) = connection.open_bi().await?;
        send.write_all(&self.hello(Side::Dialer, &challenge)).await?;
        let hello: Hello = codec::read_async(&mut receive, codec::MAX_HELLO_BYTES).await.map_err(|error| {
            match connection.close_reason() {
                Some(ConnectionError::ApplicationClosed(close)) => {
                    io::Error::other(format!("it refused us: {}", close.reason.escape_ascii()))
                }
                _ => error,
            }
        })?;
        self.config.secret.verify(Side::Listener, &challenge, hello.proof)?;
        self.config.format.check(&hello.format).map_err(io::Error::other)?;
        Ok(connection)
    }

    /// Gives `on_stream` every stream that an authenticated peer opens, until the endpoint is closed.
    pub async fn accept(self: Arc<Self>, on_stream: impl Fn(SocketAddr, Stream) + Send + Sync + 'static) {
        let on_stream = Arc::new(on_stream);
        while let Some(incoming) = self.endpoint.accept().await {
            let (connections, on_stream) = (Arc::clone(&self), Arc::clone(&on_stream));
            tokio::spawn(async move {
                let Some(connection) = connections.accept_connection(incoming).await else { return };
                while let Ok(stream) = connection.accept_bi().await {
                    on_stream(connection.remote_address(), stream);
                }
            });
        }
    }

    /// Returns the connection, if the dialer proves the secret and has our format.
    async fn accept_connection(&self, incoming: quinn::Incoming) -> Option<Connection> {
        let peer = incoming.remote_address();
        let admitted = within(self.config.idle_timeout, async { self.handshake(incoming.await?).await }).await;
        admitted.inspect_err(|error| tracing::warn!("refused the worker at {peer}: {error}")).ok()
    }

    async fn handshake(&self, connection: Connection) -> io::Result<Connection> {
        let challenge = endpoint::channel_binding(&connection)?;
        let (mut send, mut receive) = connection.accept_bi().await?;
        let hello: Hello = codec::read_async(&mut receive, codec::MAX_HELLO_BYTES).await?;
        if let Err(error) = self.config.secret.verify(Side::Dialer, &challenge, hello.proof) {
            connection.close(1u32.into(), error.to_string().as_bytes());
            return Err(error);
        }
        endpoint::allow_streams(&connection);
        send.write_all(&self.hello(Side::Listener, &challenge)).await?;
        if let Err(mismatch) = self.config.format.check(&hello.format) {
            // The dialer hangs up once it has read our format and named the difference for itself.
            let _ = tokio::time::timeout(self.config.idle_timeout / 2, connection.closed()).await;
            return Err(io::Error::other(mismatch));
        }
        Ok(connection)
    }

    fn hello(&self, side: Side, challenge: &[u8]) -> Vec<u8> {
        codec::encode(&Hello { proof: self.config.secret.proof(side, challenge), format: self.config.format.clone() })
    }
}

async fn within<T>(limit: Duration, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    let late = |_| io::Error::new(io::ErrorKind::TimedOut, format!("no answer in {limit:?}"));
    tokio::time::timeout(limit, work).await.map_err(late)?
}
