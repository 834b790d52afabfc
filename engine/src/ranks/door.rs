//! The port on which a rank accepts other ranks. It is open only while the worker starts.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use baton_kernels::{ProcessGroup, Split};
use baton_transfer::{ClusterSecret, Format, rank_link};
use serde::{Deserialize, Serialize};

use crate::{EngineError, threads};

/// For what a live rank does at once.
pub(super) const PROMPTLY: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(5);
const MAX_KNOCK_BYTES: usize = 4 << 10;
/// Connections that have yet to prove the secret. Each has a thread.
const MAX_UNPROVED: usize = 1024;

/// What a rank says first. `Lead` keeps its place and its fields, so that any two versions can refuse each other.
#[derive(Serialize, Deserialize)]
pub(super) enum Knock {
    /// To the leader, for the link that carries orders.
    Lead { rank: usize, facts: Format, door: SocketAddr },
    /// To a lower rank, for the back ends' link.
    ProcessGroup(usize),
}

pub(super) struct Door {
    pub address: SocketAddr,
    pub knocks: mpsc::Receiver<(TcpStream, Knock)>,
    secret: ClusterSecret,
    /// The port closes when this is dropped.
    _open: Arc<()>,
}

impl Door {
    pub fn open(address: SocketAddr, secret: &ClusterSecret) -> Result<Self, EngineError> {
        let bind = || -> io::Result<_> {
            let listener = TcpListener::bind(address)?;
            listener.set_nonblocking(true)?;
            Ok((listener.local_addr()?, listener))
        };
        let (address, listener) = bind().map_err(|cause| EngineError::Listen { purpose: "ranks", address, cause })?;
        let (open, (admitted, knocks)) = (Arc::new(()), mpsc::channel());
        let (is_open, greeters) = (Arc::downgrade(&open), Arc::new((secret.clone(), admitted)));
        threads::spawn("door", move || {
            while is_open.strong_count() > 0 {
                let accepted = (Arc::strong_count(&greeters) <= MAX_UNPROVED).then(|| listener.accept());
                let Some(Ok((mut stream, peer))) = accepted else {
                    std::thread::sleep(POLL);
                    continue;
                };
                let greeter = Arc::clone(&greeters);
                threads::spawn("door", move || {
                    let proof = rank_link::admit(&stream, &greeter.0, PROMPTLY);
                    match proof.and_then(|()| rank_link::read::<Knock>(&mut stream, MAX_KNOCK_BYTES)) {
                        Ok(knock) => _ = greeter.1.send((stream, knock)),
                        Err(error) => tracing::warn!("{peer} was refused as a rank: {error}"),
                    }
                });
            }
        });
        Ok(Self { address, knocks, secret: secret.clone(), _open: open })
    }

    /// Connects to every other rank, given the address of each one's door, and returns when all have come this far.
    pub fn meet(self, split: Split, doors: &[SocketAddr]) -> Result<ProcessGroup, EngineError> {
        let mut links: Vec<Option<TcpStream>> = doors.iter().map(|_| None).collect();
        let unreachable = |rank: usize| move |cause| EngineError::Rank { rank, address: doors[rank], cause };
        for (rank, link) in links.iter_mut().enumerate().take(split.rank) {
            let dial = || -> io::Result<_> {
                let stream = TcpStream::connect_timeout(&doors[rank], PROMPTLY)?;
                knock(&stream, &self.secret, &Knock::ProcessGroup(split.rank)).map(|()| stream)
            };
            *link = Some(dial().map_err(unreachable(rank))?);
        }
        // No deadline is needed: a rank that does not come has failed or fallen silent, and either ends the worker.
        while links[split.rank + 1..].iter().any(Option::is_none) {
            if let (stream, Knock::ProcessGroup(rank)) = self.knocks.recv().expect("the door is open")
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

/// Opens a conversation with the door at the other end of `stream`.
pub(super) fn knock(mut stream: &TcpStream, secret: &ClusterSecret, knock: &Knock) -> io::Result<()> {
    rank_link::greet(stream, secret, PROMPTLY)?;
    stream.write_all(&rank_link::encode(knock))
}
