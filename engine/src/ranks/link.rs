//! The connection between the leader and one other rank, with its heartbeat.

use std::io::{self, BufReader, ErrorKind, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use baton_scheduler::{CommandId, Order, Report};
use baton_transfer::{Format, rank_link};
use serde::{Deserialize, Serialize};

use super::counters::CounterDelta;
use crate::pools::Pools;
use crate::rank::ReadyRank;
use crate::threads;

const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(500);
/// A process that sends not even a heartbeat for this long is frozen or cut off.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(4);

/// The first two variants must keep their indexes and their fields, so that any two versions can refuse each other.
#[derive(Serialize, Deserialize)]
pub(super) enum RankMessage {
    /// From the leader: exit. No reason means an orderly shutdown.
    Shutdown {
        reason: Option<String>,
        silent_rank: Option<usize>,
    },
    /// From either end. The leader's heartbeat carries the id of its next order.
    Heartbeat(CommandId),
    /// A follower's settings.
    Loaded(Format),
    /// Where each rank listens.
    Listeners(Vec<SocketAddr>),
    /// From a follower, the pools that it has room for. From the leader, those that every rank has.
    Pools(Pools),
    Ready(Box<ReadyRank>),
    Order(Arc<Order>),
    Report(Report),
    Counters(Vec<CounterDelta>),
    /// From a rank that cannot start or go on. The rank then waits for `Shutdown`.
    Failed(String),
}

/// The sending half of a link. The peer's reader never waits for anything else, so a send blocks only while the peer's
/// process is stopped. Send errors are ignored, because the receiving half will find them.
pub(super) struct RankLink(Mutex<(TcpStream, CommandId)>);

pub(super) struct RankLinkReader(BufReader<TcpStream>);

/// Why a link has ended.
pub(super) struct LinkLoss {
    pub is_silent: bool,
    pub how: String,
}

impl RankLink {
    pub fn start(stream: TcpStream) -> io::Result<(Arc<Self>, RankLinkReader)> {
        stream.set_read_timeout(Some(HEARTBEAT_TIMEOUT))?;
        stream.set_write_timeout(None)?;
        let incoming = RankLinkReader(BufReader::new(stream.try_clone()?));
        let link = Arc::new(Self(Mutex::new((stream, CommandId(0)))));
        let beating = Arc::clone(&link);
        threads::spawn("heartbeat", move || {
            while beating.send_heartbeat().is_ok() {
                std::thread::sleep(HEARTBEAT_INTERVAL);
            }
        });
        Ok((link, incoming))
    }

    fn send_heartbeat(&self) -> io::Result<()> {
        let (stream, next) = &mut *self.0.lock().unwrap();
        stream.write_all(&rank_link::encode(&RankMessage::Heartbeat(*next)))
    }

    pub fn send(&self, message: &RankMessage) {
        let frame = rank_link::encode(message);
        let _ = self.0.lock().unwrap().0.write_all(&frame);
    }

    /// Sends the `frame` of order `id`, which is encoded once for all ranks.
    pub fn send_order(&self, id: CommandId, frame: &[u8]) {
        let (stream, next) = &mut *self.0.lock().unwrap();
        let _ = stream.write_all(frame);
        *next = CommandId(id.0 + 1);
    }
}

impl RankLinkReader {
    pub fn receive(&mut self) -> Result<RankMessage, LinkLoss> {
        rank_link::read(&mut self.0, rank_link::MAX_FRAME_BYTES).map_err(|error| {
            let is_silent = matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut);
            let how = match error.kind() {
                _ if is_silent => format!("it has been silent for {} s", HEARTBEAT_TIMEOUT.as_secs()),
                ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset => "its process has ended".to_owned(),
                _ => error.to_string(),
            };
            LinkLoss { is_silent, how }
        })
    }
}

impl LinkLoss {
    pub fn unexpected_message() -> Self {
        Self { is_silent: false, how: "it sent a message out of turn".to_owned() }
    }
}
