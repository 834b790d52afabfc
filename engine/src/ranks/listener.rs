//! The listener on which a rank accepts connections from other ranks. It is open only while the worker starts.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use baton_kernels::ProcessGroup;
use baton_program::Split;
use baton_transfer::{ClusterSecret, Format, rank_link};
use serde::{Deserialize, Serialize};

use crate::{EngineError, threads};

/// The timeout for connecting and for the handshake, which a live rank answers at once.
pub(super) const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
const ACCEPT_POLL_INTERVAL: Duration = Duration::from_millis(5);
const MAX_HELLO_BYTES: usize = 4 << 10;
/// The most connections that have yet to prove the secret. Each has a thread.
const MAX_UNAUTHENTICATED: usize = 1024;

/// The first message on a connection. `ToLeader` must keep its index and its fields, so that any two versions can
/// refuse each other.
#[derive(Serialize, Deserialize)]
pub(super) enum Hello {
    /// To the leader, for the link that carries orders.
    ToLeader { rank: usize, facts: Format, listener: SocketAddr },
    /// To a lower rank, for the process group's link. It carries the sender's rank.
    ToPeer(usize),
}

pub(super) struct RankListener {
    pub address: SocketAddr,
    pub hellos: mpsc::Receiver<(TcpStream, Hello)>,
    secret: ClusterSecret,
    /// The port closes when this is dropped.
    _open: Arc<()>,
}

impl RankListener {
    pub fn open(address: SocketAddr, secret: &ClusterSecret) -> Result<Self, EngineError> {
        let bind = || -> io::Result<_> {
            let listener = TcpListener::bind(address)?;
            listener.set_nonblocking(true)?;
            Ok((listener.local_addr()?, listener))
        };
        let (address, listener) = bind().map_err(|cause| EngineError::Listen { purpose: "ranks", address, cause })?;
        let (open, (admitted, hellos)) = (Arc::new(()), mpsc::channel());
        let (is_open, handshakes) = (Arc::downgrade(&open), Arc::new((secret.clone(), admitted)));
        threads::spawn("rank-listener", move || {
            while is_open.strong_count() > 0 {
                let accepted = (Arc::strong_count(&handshakes) <= MAX_UNAUTHENTICATED).then(|| listener.accept());
                let Some(Ok((mut stream, peer))) = accepted else {
                    std::thread::sleep(ACCEPT_POLL_INTERVAL);
                    continue;
                };
                let handshake = Arc::clone(&handshakes);
                threads::spawn("rank-listener", move || {
                    let proof = rank_link::handshake_as_listener(&stream, &handshake.0, HANDSHAKE_TIMEOUT);
                    match proof.and_then(|()| rank_link::read::<Hello>(&mut stream, MAX_HELLO_BYTES)) {
                        Ok(hello) => _ = handshake.1.send((stream, hello)),
                        Err(error) => tracing::warn!("{peer} was refused as a rank: {error}"),
                    }
                });
            }
        });
        Ok(Self { address, hellos, secret: secret.clone(), _open: open })
    }

    /// Connects to every other rank, given each one's listener. It is a barrier: it returns when all ranks have
    /// connected.
    pub fn form_process_group(self, split: Split, listeners: &[SocketAddr]) -> Result<ProcessGroup, EngineError> {
        let mut links: Vec<Option<TcpStream>> = listeners.iter().map(|_| None).collect();
        let unreachable =
            |rank: usize| move |cause| EngineError::RankUnreachable { rank, address: listeners[rank], cause };
        for (rank, link) in links.iter_mut().enumerate().take(split.rank) {
            let dial = || -> io::Result<_> {
                let stream = TcpStream::connect_timeout(&listeners[rank], HANDSHAKE_TIMEOUT)?;
                send_hello(&stream, &self.secret, &Hello::ToPeer(split.rank)).map(|()| stream)
            };
            *link = Some(dial().map_err(unreachable(rank))?);
        }
        // No deadline is needed: a rank that does not connect has failed or fallen silent, and either ends the worker.
        while links[split.rank + 1..].iter().any(Option::is_none) {
            if let (stream, Hello::ToPeer(rank)) = self.hellos.recv().expect("the listener is open")
                && (split.rank + 1..links.len()).contains(&rank)
            {
                links[rank] = Some(stream);
            }
        }
        let streams = || links.iter().enumerate().filter_map(|(rank, link)| Some((rank, link.as_ref()?)));
        for (rank, mut stream) in streams() {
            let untimed = stream.set_read_timeout(None).and_then(|()| stream.set_write_timeout(None));
            untimed.and_then(|()| stream.write_all(&[0])).map_err(unreachable(rank))?;
        }
        for (rank, mut stream) in streams() {
            stream.read_exact(&mut [0]).map_err(unreachable(rank))?;
        }
        Ok(ProcessGroup { split, links })
    }
}

/// Proves the secret to the listener at the other end of `stream`, and sends `hello`.
pub(super) fn send_hello(mut stream: &TcpStream, secret: &ClusterSecret, hello: &Hello) -> io::Result<()> {
    rank_link::handshake_as_dialer(stream, secret, HANDSHAKE_TIMEOUT)?;
    stream.write_all(&rank_link::encode(hello))
}
