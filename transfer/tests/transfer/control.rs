//! The control channel: who may open a room, and how each room ends.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use baton_hicache::PerGroup;
use baton_request::CachedTokens;
use baton_transfer::protocol::{Claim, Endpoint, Holder, Offer, RoomId, ToDecode, ToPrefill, TransportKind};
use baton_transfer::{ClusterSecret, Control, Format, Incoming, QuicConfig};
use tokio::runtime::Runtime;

use crate::rig::{EXPORT, SECRET, TEST_TIMEOUT};

/// A worker's control channel, on a runtime of its own. Dropping the runtime kills it without telling its peers.
struct Worker {
    control: Control,
    inbox: std::sync::mpsc::Receiver<Incoming>,
    log: Log,
    runtime: Runtime,
}

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<u8>>>);

impl std::io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

fn config() -> QuicConfig {
    QuicConfig {
        bind: "127.0.0.1:0".parse().unwrap(),
        secret: ClusterSecret::new(SECRET),
        format: Format::new([("kv_type", "bf16"), ("page_size", "16")]),
        idle_timeout: TEST_TIMEOUT * 2,
    }
}

/// For the tests in which a worker must notice that its peer has died.
fn short_idle_timeout() -> QuicConfig {
    QuicConfig { idle_timeout: Duration::from_secs(4), ..config() }
}

fn claim(token: u32) -> ToPrefill {
    ToPrefill::Claim(Box::new(Claim { prompt: vec![token; 3], ..Claim::default() }))
}

impl Worker {
    fn start(config: QuicConfig) -> Self {
        let (log, (sender, inbox)) = (Log::default(), std::sync::mpsc::channel());
        let thread_log = log.clone();
        let keep_log = move || {
            let log = thread_log.clone();
            let subscriber = tracing_subscriber::fmt().with_writer(move || log.clone()).finish();
            std::mem::forget(tracing::subscriber::set_default(subscriber));
        };
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        let runtime = builder.worker_threads(1).on_thread_start(keep_log).enable_all().build().unwrap();
        let control = runtime.block_on(async { Control::start(config, move |incoming| drop(sender.send(incoming))) });
        Self { control: control.unwrap(), inbox, log, runtime }
    }

    fn claim(&self, room: u32, peer: SocketAddr) {
        self.control.open(RoomId(room.into()), peer);
        self.control.to_prefill(RoomId(room.into()), claim(room));
    }

    fn next(&self) -> Incoming {
        self.inbox.recv_timeout(TEST_TIMEOUT).expect("a message comes")
    }

    /// Waits for the claim of the room that a peer calls `room`, and returns this side's id for it.
    fn claimed(&self, room: u32) -> RoomId {
        match self.next() {
            Incoming::FromDecode(own, message) if message == claim(room) => own,
            other => panic!("{other:?}"),
        }
    }

    /// Waits for `room` to be revoked, and returns the reason.
    fn revoked(&self, room: u32) -> String {
        match self.next() {
            Incoming::FromPrefill(ended, ToDecode::Revoked(why)) if ended == RoomId(room.into()) => why,
            other => panic!("{other:?}"),
        }
    }

    fn wait_for_log(&self, text: &str) {
        let began = std::time::Instant::now();
        while !String::from_utf8_lossy(&self.log.0.lock().unwrap()).contains(text) {
            assert!(began.elapsed() < TEST_TIMEOUT, "the log never said {text:?}");
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

#[test]
fn rooms_keep_their_messages_apart_and_an_unnamed_holder_is_the_host_that_was_dialled() {
    let (prefill, decode) = (Worker::start(config()), Worker::start(config()));
    let [first, second] = [7, 8].map(|room| {
        decode.claim(room, prefill.control.address());
        prefill.claimed(room)
    });
    let offer = |address: &str| {
        let endpoints = vec![Endpoint { kind: TransportKind::Tcp, address: address.parse().unwrap() }];
        let holders = vec![Holder { endpoints, layouts: PerGroup::new() }];
        ToDecode::Offer(Box::new(Offer {
            export: EXPORT,
            holders,
            pages: PerGroup::new(),
            cached: CachedTokens::default(),
            tokens_without_snapshot: 0,
        }))
    };
    prefill.control.to_decode(second, offer("0.0.0.0:5"));
    assert_eq!(decode.next(), Incoming::FromPrefill(RoomId(8), offer("127.0.0.1:5")));
    decode.control.to_prefill(RoomId(7), ToPrefill::Cancel);
    assert_eq!(prefill.next(), Incoming::FromDecode(first, ToPrefill::Cancel));
    decode.control.to_prefill(RoomId(8), ToPrefill::Release);
    assert_eq!(prefill.next(), Incoming::FromDecode(second, ToPrefill::Release));
    prefill.control.to_decode(second, ToDecode::Intact);
    assert_eq!(decode.next(), Incoming::FromPrefill(RoomId(8), ToDecode::Intact));
}

#[test]
fn both_workers_name_the_field_in_which_they_differ() {
    for (field, ours, theirs) in [("kv_type", "bf16", "fp8"), ("protocol", "1", "2")] {
        let worker = |value| Worker::start(QuicConfig { format: Format::new([(field, value)]), ..config() });
        let (prefill, decode) = (worker(theirs), worker(ours));
        decode.claim(1, prefill.control.address());
        let why = decode.revoked(1);
        assert!(why.contains(&format!("{field} ({ours:?} here, {theirs:?} there)")), "{why}");
        prefill.wait_for_log(&format!("{field} ({theirs:?} here, {ours:?} there)"));
        assert!(prefill.inbox.try_recv().is_err());
    }
}

#[test]
fn a_worker_with_another_secret_or_none_opens_no_room() {
    let prefill = Worker::start(config());
    for secret in ["another cluster's secret", ""] {
        let stranger = Worker::start(QuicConfig { secret: ClusterSecret::new(secret), ..config() });
        stranger.claim(1, prefill.control.address());
        assert!(stranger.revoked(1).contains("the cluster secrets differ"));
    }
    prefill.wait_for_log("the cluster secrets differ");
    assert!(prefill.inbox.try_recv().is_err());
}

#[test]
fn the_rooms_of_a_decode_worker_that_dies_are_cancelled() {
    let (prefill, decode) = (Worker::start(short_idle_timeout()), Worker::start(short_idle_timeout()));
    decode.claim(1, prefill.control.address());
    let room = prefill.claimed(1);
    drop(decode.runtime);
    assert_eq!(prefill.next(), Incoming::FromDecode(room, ToPrefill::Cancel));
}

#[test]
fn a_dead_prefill_worker_ends_its_rooms_and_its_successor_on_the_same_port_is_used() {
    // No other test binds this address, so the port is still free for the successor.
    let prefill = Worker::start(QuicConfig { bind: "127.0.0.2:0".parse().unwrap(), ..short_idle_timeout() });
    let decode = Worker::start(short_idle_timeout());
    let address = prefill.control.address();
    decode.claim(1, address);
    prefill.claimed(1);
    let Worker { control, runtime, .. } = prefill;
    drop((runtime, control));
    assert!(decode.revoked(1).contains(&address.to_string()));
    decode.claim(2, address);
    assert!(decode.revoked(2).contains("no answer"));
    for room in 3..6 {
        decode.claim(room, address);
        assert!(decode.revoked(room).contains("when it was last dialled"), "it waited for another dial");
    }

    let (successor, began) = (Worker::start(QuicConfig { bind: address, ..config() }), Instant::now());
    for room in 6.. {
        decode.claim(room, address);
        if successor.inbox.recv_timeout(Duration::from_millis(100)).is_ok() {
            break;
        }
        assert!(began.elapsed() < TEST_TIMEOUT, "the successor is never used");
    }
}

#[test]
fn a_goodbye_ends_rooms_without_waiting_for_silence() {
    let (prefill, decode) = (Worker::start(config()), Worker::start(config()));
    decode.claim(1, prefill.control.address());
    prefill.claimed(1);
    prefill.runtime.block_on(prefill.control.close());
    decode.revoked(1);
}
