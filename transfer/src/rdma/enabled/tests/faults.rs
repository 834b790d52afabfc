//! Tests of RDMA links that break.

use std::io::{BufRead, BufReader, ErrorKind};
use std::net::{SocketAddr, TcpListener};
use std::process::{Command, Stdio};
use std::sync::{Arc, Barrier, mpsc};
use std::time::Duration;

use super::super::holder::HolderLink;
use super::super::nics::Nics;
use super::super::wire::{self, Request};
use super::rig::{self, EXPORT, Kind, Memory, PAGES, Rank, TEST_TIMEOUT, is_skipped, on, place};
use crate::protocol::RoomId;
use crate::secret::Side;
use crate::{ReadError, Transport};

/// A timeout that is shorter than the NIC's retries take.
const SHORT: Duration = Duration::from_secs(2);

fn link_error(result: Result<usize, ReadError>) -> std::io::Error {
    let Err(ReadError::Link(error)) = result else { panic!("the link did not fail: {result:?}") };
    error
}

#[test]
fn a_wrong_rkey_fails_the_read_and_the_link_is_replaced() {
    if is_skipped() {
        return;
    }
    let (holder, reader) = (Rank::new(Memory::filled(Kind::Host)), Rank::new(Memory::empty(Kind::Host)));
    reader.assert_reads(&holder);
    let idle = &reader.transport.client.pool.idle;
    // Breaks the key of one lane only, so that the others are in flight when it fails.
    idle.lock().unwrap()[0].2.holder.lanes[1].arenas[0].as_mut().unwrap().key ^= 0x55;
    let error = link_error(reader.read(holder.address())).to_string();
    assert!(error.contains("remote access error"), "{error}");
    assert!(idle.lock().unwrap().is_empty());
    reader.assert_reads(&holder);
}

#[test]
fn a_peer_with_the_right_rkey_cannot_write() {
    if is_skipped() {
        return;
    }
    let (holder, reader) = (Rank::new(Memory::filled(Kind::Host)), Rank::new(Memory::empty(Kind::Host)));
    reader.assert_reads(&holder);
    holder.memory.change(0, |bytes| bytes.fill(0xAB));
    let (.., mut link) = reader.transport.client.pool.idle.lock().unwrap().remove(0);
    let error = link.write_to_holder().unwrap_err().to_string();
    assert!(error.contains("remote"), "{error}");
    assert!(holder.memory.page(0).iter().all(|&byte| byte == 0xAB));
}

/// A holder that keeps its connection and destroys its queue pairs: after it has allowed a read, or as soon as they are
/// connected. The channel says when a read was allowed.
fn holder_without_queue_pairs(from_the_start: bool) -> (SocketAddr, mpsc::Receiver<()>) {
    let config = rig::config(&Arc::new(Memory::filled(Kind::Host)), TEST_TIMEOUT);
    let (listener, (allowed, allowances)) = (TcpListener::bind(config.bind).unwrap(), mpsc::channel());
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        let (nics, stream) = (Nics::new(&on(&[]), &config.memory).unwrap(), Arc::new(listener.accept().unwrap().0));
        wire::handshake(&stream, &config, Side::Listener).unwrap();
        let mut link = HolderLink::welcome(&nics, &stream).unwrap();
        if !from_the_start {
            wire::send(&stream, &true).unwrap();
            wire::receive::<Request>(&stream).unwrap();
        }
        link.lanes.all.clear();
        wire::send(&stream, &true).unwrap();
        let _ = allowed.send(());
        let _ = wire::receive::<Request>(&stream);
    });
    (address, allowances)
}

#[test]
fn a_destroyed_queue_pair_is_reported_by_the_nic_or_by_our_deadline() {
    if is_skipped() {
        return;
    }
    let holder = Rank::new(Memory::filled(Kind::Host));
    for (timeout, cause) in [(TEST_TIMEOUT, "retry counter exceeded"), (SHORT, "the peer stalled")] {
        let reader = Rank::with(Memory::empty(Kind::Host), on(&[]), timeout);
        let error = link_error(reader.read(holder_without_queue_pairs(false).0)).to_string();
        assert!(error.contains(cause), "{error}");
        reader.assert_reads(&holder);
    }
}

#[test]
fn a_peer_that_only_tcp_reaches_is_unreachable() {
    if is_skipped() {
        return;
    }
    let result = Rank::with(Memory::empty(Kind::Host), on(&[]), SHORT).read(holder_without_queue_pairs(true).0);
    assert!(matches!(&result, Err(ReadError::Unreachable(error)) if error.kind() == ErrorKind::TimedOut), "{result:?}");
}

#[test]
fn a_reader_sleeps_while_it_waits_for_the_nic_and_a_fence_wakes_it() {
    if is_skipped() {
        return;
    }
    let (reader, (address, allowed)) = (Rank::new(Memory::empty(Kind::Host)), holder_without_queue_pairs(false));
    let result = reader.start_read(address);
    allowed.recv().unwrap();
    let is_in_poll = |task: std::fs::DirEntry| {
        let says = |file, text| std::fs::read_to_string(task.path().join(file)).is_ok_and(|all| all.contains(text));
        says("comm", "rdma-read") && says("wchan", "poll")
    };
    while !std::fs::read_dir("/proc/self/task").unwrap().flatten().any(is_in_poll) {
        assert!(result.try_recv().is_err(), "the reader never slept");
    }
    reader.transport.fence(RoomId(1));
    assert!(matches!(result.recv_timeout(TEST_TIMEOUT), Ok(Err(ReadError::Fenced))));
}

#[test]
fn a_reader_that_has_the_keys_reads_nothing_after_a_revocation() {
    if is_skipped() {
        return;
    }
    // The reader stops at its first check, with batches still to post.
    let (gate, mut memory) = (Arc::new(Barrier::new(2)), Memory::empty(Kind::Host));
    let inner = Arc::clone(&gate);
    memory.on_read = Box::new(move |calls| {
        if calls == 0 {
            inner.wait();
            inner.wait();
        }
    });
    let (holder, reader) = (Rank::new(Memory::filled(Kind::Host)), Rank::new(memory));
    let result = reader.start_read(holder.address());
    gate.wait();
    let (done, revoked) = mpsc::channel();
    holder.transport.revoke(EXPORT, Box::new(move || done.send(()).unwrap()));
    revoked.recv_timeout(TEST_TIMEOUT).unwrap();
    let reused = vec![0xEE; rig::layout().page_bytes()];
    (0..PAGES).for_each(|page| holder.memory.change(page, |bytes| bytes.copy_from_slice(&reused)));
    gate.wait();
    link_error(result.recv_timeout(TEST_TIMEOUT).unwrap());
    assert!((0..PAGES).all(|page| reader.memory.page(page) != reused));
}

/// The test also runs itself as the holder: a process that signals itself while it stages its third batch.
#[test]
fn a_holder_that_is_killed_or_stopped_mid_transfer_fails_the_read() {
    const SIGNAL: &str = "BATON_TEST_HOLDER_SIGNAL";
    if is_skipped() {
        return;
    }
    if let Ok(signal) = std::env::var(SIGNAL) {
        let (mut memory, signal) = (Memory::filled(Kind::Staged), signal.parse().unwrap());
        // SAFETY: it takes no pointers.
        memory.on_read = Box::new(move |calls| assert!(calls != 2 || unsafe { libc::raise(signal) } == 0));
        let holder = Rank::new(memory);
        println!("\nholder at {}", holder.address());
        return drop(std::io::stdin().read_line(&mut String::new()));
    }
    for (signal, kind) in [(libc::SIGKILL, ErrorKind::UnexpectedEof), (libc::SIGSTOP, ErrorKind::TimedOut)] {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command
            .args(["--exact", std::thread::current().name().unwrap(), "--nocapture"])
            .env(SIGNAL, signal.to_string());
        let mut holder = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(holder.stdout.take().unwrap()).lines().map_while(Result::ok);
        let address = lines.find_map(|line| line.strip_prefix("holder at ")?.parse().ok()).unwrap();
        let reader = Rank::with(Memory::empty(Kind::Host), on(&[]), SHORT);
        let result = reader.read(address);
        holder.kill().and_then(|()| holder.wait()).unwrap();
        assert_eq!(link_error(result).kind(), kind);
        assert!(reader.memory.page(place(PAGES - 1)).iter().all(|&byte| byte == 0));
        reader.assert_reads(&Rank::new(Memory::filled(Kind::Host)));
    }
}
