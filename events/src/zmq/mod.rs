//! SGLang's two sockets: PUB for the stream, and ROUTER for replays. Each peer has a task and a place in the [`ReplayBuffer`].

mod replay_buffer;
mod socket;
mod wire;

use std::collections::HashSet;
use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

pub(crate) use self::replay_buffer::ReplayBuffer;
pub use self::socket::BindError;
use self::socket::Listener;
use self::wire::{Connection, Stream};
use crate::EventsConfig;
use crate::config::Endpoint;

/// The most peers on each socket. More are turned away.
const MAX_PEERS: usize = 256;
const GREETING_TIMEOUT: Duration = Duration::from_secs(10);
/// The pause after a failure to connect or to accept.
const RETRY_INTERVAL: Duration = Duration::from_millis(250);

/// Serves `buffer` until the tasks are dropped.
pub(crate) async fn open(config: &EventsConfig, buffer: &Arc<ReplayBuffer>) -> Result<JoinSet<()>, BindError> {
    let socket =
        |kind, window| Socket { kind, window, topic: config.topic.as_str().into(), buffer: Arc::clone(buffer) };
    let (publisher, mut tasks) = (socket(Kind::Pub, config.hwm), JoinSet::new());
    if config.bind {
        tasks.spawn(publisher.listen(Listener::bind(&config.endpoint, "publishing").await?));
    } else {
        tracing::info!("publishing KV events to {}", config.endpoint);
        tasks.spawn(publisher.dial(config.endpoint.clone()));
    }
    if let Some(endpoint) = &config.replay_endpoint {
        tasks.spawn(socket(Kind::Router, config.buffer_steps).listen(Listener::bind(endpoint, "replaying").await?));
    }
    Ok(tasks)
}

#[derive(Clone, Copy)]
enum Kind {
    Pub,
    Router,
}

#[derive(Clone)]
struct Socket {
    kind: Kind,
    /// How many of the latest batches a peer can be sent.
    window: usize,
    topic: Arc<str>,
    buffer: Arc<ReplayBuffer>,
}

impl Socket {
    async fn listen(self, listener: Listener) {
        let mut peers = JoinSet::new();
        loop {
            let accepted = listener.accept().await;
            while peers.try_join_next().is_some() {}
            match accepted {
                Ok(stream) if peers.len() < MAX_PEERS => _ = peers.spawn(self.clone().serve(stream)),
                Ok(_) => {}
                Err(_) => sleep(RETRY_INTERVAL).await,
            }
        }
    }

    async fn dial(self, endpoint: Endpoint) {
        loop {
            match socket::connect(&endpoint).await {
                Ok(stream) => self.clone().serve(stream).await,
                Err(error) => tracing::debug!(%error, "cannot reach the reader of KV events at {endpoint}"),
            }
            sleep(RETRY_INTERVAL).await;
        }
    }

    async fn serve(self, stream: Box<dyn Stream>) {
        let greet = |socket_type| timeout(GREETING_TIMEOUT, Connection::open(stream, socket_type));
        // Taken before the greeting, so that a subscriber that has seen the greeting misses no later batch.
        let next = self.buffer.end();
        let session = async {
            match self.kind {
                Kind::Pub => self.publish(greet("PUB").await??, next).await,
                Kind::Router => self.replay(greet("ROUTER").await??).await,
            }
        };
        let Err(error) = session.await;
        tracing::debug!(%error, "a reader of KV events has left");
    }

    async fn publish(&self, mut peer: Connection, mut next: u64) -> io::Result<Infallible> {
        let topic = self.topic.as_bytes();
        // The lengths of the prefixes of the topic that the peer has subscribed to.
        let mut subscriptions = HashSet::new();
        loop {
            tokio::select! {
                message = peer.receive() => match &message?[0][..] {
                    [1, prefix @ ..] if topic.starts_with(prefix) => _ = subscriptions.insert(prefix.len()),
                    [0, prefix @ ..] if topic.starts_with(prefix) => _ = subscriptions.remove(&prefix.len()),
                    _ => {}
                },
                () = self.buffer.reaches(next), if !subscriptions.is_empty() => {
                    let (sequence, batch) = self.buffer.first(next, self.window).expect("the latest batch is kept");
                    next = sequence + 1;
                    peer.send(&[topic, &sequence.to_be_bytes(), &batch]).await?;
                }
            }
        }
    }

    async fn replay(&self, mut peer: Connection) -> io::Result<Infallible> {
        loop {
            let request = peer.receive().await?;
            let [_delimiter, start] = &request[..] else { continue };
            let Ok(mut next) = start[..].try_into().map(u64::from_be_bytes) else { continue };
            let end = self.buffer.end();
            while let Some((sequence, batch)) = self.buffer.first(next, self.window).filter(|(at, _)| *at < end) {
                next = sequence + 1;
                peer.send(&[b"", self.topic.as_bytes(), &sequence.to_be_bytes(), &batch]).await?;
            }
            peer.send(&[b"", b"", &[0xff; 8], b""]).await?;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn subscriber(socket: &Socket) -> Connection {
        let (near, far) = tokio::io::duplex(256);
        tokio::spawn(socket.clone().serve(Box::new(near)));
        let mut connection = Connection::open(Box::new(far), "SUB").await.unwrap();
        connection.send(&[b"\x01kv"]).await.unwrap();
        connection
    }

    async fn next_sequence(connection: &mut Connection) -> u64 {
        u64::from_be_bytes(connection.receive().await.unwrap()[1][..].try_into().unwrap())
    }

    #[tokio::test]
    async fn a_stalled_subscriber_skips_to_its_high_water_mark_and_delays_no_other() {
        let buffer = Arc::new(ReplayBuffer::new(&EventsConfig::default()));
        let socket = Socket { kind: Kind::Pub, window: 4, topic: "kv-1".into(), buffer: Arc::clone(&buffer) };
        let (mut stalled, mut quick) = (subscriber(&socket).await, subscriber(&socket).await);
        for sequence in 0..100 {
            buffer.push(vec![0; 1000].into());
            assert_eq!(next_sequence(&mut quick).await, sequence);
        }
        let mut seen = vec![next_sequence(&mut stalled).await];
        while seen.last() != Some(&99) {
            seen.push(next_sequence(&mut stalled).await);
        }
        assert!(seen.len() == 5 && seen.ends_with(&[96, 97, 98, 99]), "{seen:?}");
    }
}
