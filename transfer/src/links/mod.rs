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
use crate::{ControlConfig, Format, codec};

/// Nothing refuses a UDP packet, so this is how long it takes to learn that nobody is there.
const DIAL_TIMEOUT: Duration = Duration::from_millis(1500);
/// How long rooms wait for a peer that did not answer its last dial. The dial goes on without them.
const REDIAL_PATIENCE: Duration = Duration::from_millis(50);
/// How long after its last dial such a peer is remembered.
const SILENT_PEER_MEMORY: Duration = Duration::from_secs(3600);

/// The first frame each way. Its encoding is the same in every version, so that any two can name their difference.
#[derive(Serialize, Deserialize)]
pub struct Hello {
    pub proof: [u8; 32],
    pub format: Format,
}

pub type Stream = (quinn::SendStream, quinn::RecvStream);

/// One dial, whose outcome every room that waited for it shares.
#[derive(Clone)]
struct Dial {
    began: Instant,
    /// Whether the dial before it had no answer.
    is_redial: bool,
    outcome: watch::Receiver<Option<io::Result<Connection>>>,
}

impl Dial {
    /// Whether it is in progress, or gave a connection that is still open.
    fn is_alive(&self) -> bool {
        self.outcome.borrow().as_ref().is_none_or(|it| it.as_ref().is_ok_and(|link| link.close_reason().is_none()))
    }

    fn had_no_answer(&self) -> bool {
        matches!(&*self.outcome.borrow(), Some(Err(error)) if error.kind() == io::ErrorKind::TimedOut)
    }

    async fn connection(mut self) -> io::Result<Connection> {
        let deadline = self.began + if self.is_redial { REDIAL_PATIENCE } else { 2 * DIAL_TIMEOUT };
        let outcome = timeout_at(deadline, self.outcome.wait_for(Option::is_some)).await;
        match outcome.ok().and_then(Result::ok).as_deref() {
            Some(Some(Ok(connection))) => Ok(connection.clone()),
            Some(Some(Err(error))) => Err(io::Error::other(error.to_string())),
            _ => Err(io::Error::other("it did not answer when it was last dialled")),
        }
    }
}

pub struct Links {
    config: ControlConfig,
    endpoint: Endpoint,
    address: SocketAddr,
    dials: Mutex<HashMap<SocketAddr, Dial>>,
}

impl Links {
    pub fn bind(config: ControlConfig, traffic: Traffic) -> io::Result<Self> {
        let endpoint = endpoint::bind(config.bind, config.silence, traffic)?;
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

    /// The dial that rooms with `peer` share, which it starts if there is none.
    fn live_dial(self: &Arc<Self>, peer: SocketAddr) -> Dial {
        let mut dials = self.dials.lock().unwrap();
        let last = dials.get(&peer);
        if let Some(dial) = last.filter(|dial| dial.is_alive()) {
            return dial.clone();
        }
        let (links, (sender, outcome)) = (Arc::clone(self), watch::channel(None));
        tokio::spawn(async move { sender.send(Some(within(DIAL_TIMEOUT, links.dial(peer)).await)).is_ok() });
        let dial = Dial { began: Instant::now(), is_redial: last.is_some_and(Dial::had_no_answer), outcome };
        dials.retain(|_, dial| dial.is_alive() || dial.had_no_answer() && dial.began.elapsed() < SILENT_PEER_MEMORY);
        dials.insert(peer, dial.clone());
        dial
    }

    async fn dial(&self, peer: SocketAddr) -> io::Result<Connection> {
        let connection = self.endpoint.connect(peer, endpoint::SERVER_NAME).map_err(io::Error::other)?.await?;
        let challenge = endpoint::binding(&connection)?;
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

    /// Gives `host` every stream that a member opens, until the links are closed.
    pub async fn accept(self: Arc<Self>, host: impl Fn(SocketAddr, Stream) + Send + Sync + 'static) {
        let host = Arc::new(host);
        while let Some(incoming) = self.endpoint.accept().await {
            let (links, host) = (Arc::clone(&self), Arc::clone(&host));
            tokio::spawn(async move {
                let Some(connection) = links.admit(incoming).await else { return };
                while let Ok(stream) = connection.accept_bi().await {
                    host(connection.remote_address(), stream);
                }
            });
        }
    }

    /// The connection, if the dialer is a member with our format.
    async fn admit(&self, incoming: quinn::Incoming) -> Option<Connection> {
        let peer = incoming.remote_address();
        let admitted = within(self.config.silence, async { self.greet(incoming.await?).await }).await;
        admitted.inspect_err(|error| tracing::warn!("refused the worker at {peer}: {error}")).ok()
    }

    async fn greet(&self, connection: Connection) -> io::Result<Connection> {
        let challenge = endpoint::binding(&connection)?;
        let (mut send, mut receive) = connection.accept_bi().await?;
        let hello: Hello = codec::read_async(&mut receive, codec::MAX_HELLO_BYTES).await?;
        if let Err(error) = self.config.secret.verify(Side::Dialer, &challenge, hello.proof) {
            connection.close(1u32.into(), error.to_string().as_bytes());
            return Err(error);
        }
        endpoint::trust(&connection);
        send.write_all(&self.hello(Side::Listener, &challenge)).await?;
        if let Err(mismatch) = self.config.format.check(&hello.format) {
            // The dialer hangs up once it has read our format and named the difference for itself.
            let _ = tokio::time::timeout(self.config.silence / 2, connection.closed()).await;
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
