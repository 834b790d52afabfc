//! The connection between the leader and one other rank, with its heartbeat.

use std::io::{self, BufReader, ErrorKind, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use baton_scheduler::{CommandId, Order, Report};
use baton_transfer::{Format, rank_link};
use serde::{Deserialize, Serialize};

use super::counters::Count;
use crate::pools::Pools;
use crate::rank::Member;
use crate::threads;

const BEAT: Duration = Duration::from_millis(500);
/// A process that sends not even a heartbeat for this long is frozen or cut off.
const SILENCE: Duration = Duration::from_secs(4);

/// The first two keep their places and their fields, so that any two versions can refuse each other.
#[derive(Serialize, Deserialize)]
pub(super) enum Message {
    /// From the leader. With no reason, the worker has been asked to stop.
    End {
        reason: Option<String>,
        silent_rank: Option<usize>,
    },
    /// From either end. The leader's says which order comes next.
    Beat(CommandId),
    Loaded {
        settings: Format,
        pools: Pools,
    },
    Plan {
        pools: Pools,
        doors: Vec<SocketAddr>,
    },
    Ready(Box<Member>),
    Order(Arc<Order>),
    Report(Report),
    Counts(Vec<Count>),
    /// From a rank that cannot start or go on. It waits for the end.
    Failed(String),
}

/// The sending half. A send blocks only while the other process is stopped, because its reader waits for nothing. Errors
/// are left for the receiving half to find.
pub(super) struct Link(Mutex<(TcpStream, CommandId)>);

pub(super) struct Incoming(BufReader<TcpStream>);

/// Why a link has ended.
pub(super) struct Loss {
    pub is_silent: bool,
    pub how: String,
}

impl Link {
    pub fn start(stream: TcpStream) -> io::Result<(Arc<Self>, Incoming)> {
        stream.set_read_timeout(Some(SILENCE))?;
        stream.set_write_timeout(None)?;
        let incoming = Incoming(BufReader::new(stream.try_clone()?));
        let link = Arc::new(Self(Mutex::new((stream, CommandId(0)))));
        let beating = Arc::clone(&link);
        threads::spawn("heartbeat", move || {
            while beating.beat().is_ok() {
                std::thread::sleep(BEAT);
            }
        });
        Ok((link, incoming))
    }

    fn beat(&self) -> io::Result<()> {
        let (stream, next) = &mut *self.0.lock().unwrap();
        stream.write_all(&rank_link::encode(&Message::Beat(*next)))
    }

    pub fn send(&self, message: &Message) {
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

impl Incoming {
    pub fn receive(&mut self) -> Result<Message, Loss> {
        rank_link::read(&mut self.0, rank_link::MAX_FRAME_BYTES).map_err(|error| {
            let is_silent = matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut);
            let how = match error.kind() {
                _ if is_silent => format!("it has been silent for {} s", SILENCE.as_secs()),
                ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset => "its process has ended".to_owned(),
                _ => error.to_string(),
            };
            Loss { is_silent, how }
        })
    }
}

impl Loss {
    pub fn out_of_turn() -> Self {
        Self { is_silent: false, how: "it sent a message out of turn".to_owned() }
    }
}
