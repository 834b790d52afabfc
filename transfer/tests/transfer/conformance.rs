//! What every transport must do.

use std::io::{Read as _, Write};
use std::net::{Shutdown, TcpStream, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use baton_hicache::Layout;
use baton_hicache::trailer::Damage;
use baton_transfer::protocol::{ExportId, RoomId, TransportKind};
use baton_transfer::{Read, ReadError};
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rand::{Rng, RngCore, SeedableRng};

use crate::rig::*;

/// Twelve pages, as source and destination. The gate is before the last, so the others have been sent when it is
/// reached.
const DOZEN: [(u32, u32); 12] =
    [(1, 12), (2, 11), (3, 10), (4, 9), (5, 8), (6, 7), (7, 6), (8, 5), (9, 4), (10, 3), (11, 2), (12, 1)];

fn on_every_transport(test: impl Fn(Setup)) {
    for kind in kinds() {
        println!("over {kind}");
        test(Setup::new(kind));
    }
}

/// For a `test` that needs no gate, and so can use the shared memory of CPU workers too.
fn on_every_path(test: impl Fn(Setup)) {
    on_every_transport(&test);
    println!("over shm between host arenas");
    test(Setup { memory: Memory::Shareable, ..Setup::new(TransportKind::Shm) });
}

/// Runs `test` on the transports in which the holder sends the bytes, and so can leave a read waiting for them.
fn on_every_wire(test: impl Fn(Setup)) {
    on_every_transport(|setup| {
        if setup.kind != Some(TransportKind::Shm) {
            test(setup)
        }
    });
}

/// A read of [`DOZEN`] in room 1 that its holder has stopped serving part of the way through.
struct MidRead {
    holder: Rank,
    reader: Rank,
    gate: Arc<Gate>,
    read: Pending<Result<usize, ReadError>>,
}

impl MidRead {
    fn new(setup: &Setup) -> Self {
        let gate = Gate::before(12);
        let (holder, reader) = (Setup { gate: Some(Arc::clone(&gate)), ..setup.clone() }.holding(), setup.start());
        let read = reader.begin(read_of(1, &[&holder], &DOZEN));
        gate.wait_until_reached();
        Self { holder, reader, gate, read }
    }
}

/// After a failed read has been reported, its pages are someone else's: what the holder sends late must not land.
fn assert_nothing_lands_late(holder: &Rank, reader: &Rank, gate: &Gate) {
    let blank = vec![0; reader.page(0, 0).len()];
    DOZEN.iter().for_each(|&(_, dst)| reader.put(0, dst, &blank));
    gate.open();
    reader.begin(read_of(2, &[holder], &[(12, 14)])).wait().unwrap();
    holder.revoke().wait();
    assert!(reader.has((12, 14)) && DOZEN.iter().all(|&(_, dst)| reader.is_blank(dst)));
}

#[test]
fn scattered_pages_of_two_groups_arrive_block_by_block_and_nothing_else_is_written() {
    on_every_path(|setup| {
        let small = |layers: Vec<u32>| Layout { page_tokens: 2, head_dim: 8, layers, heads: 0..2 };
        let setup = Setup { layouts: vec![small(vec![0, 1, 3]), small(vec![2])], pages: 1000, ..setup };
        let (holder, reader) = (setup.holding(), setup.start());
        let rng = &mut SmallRng::seed_from_u64(1);
        let [sources, places] = [(); 2].map(|()| {
            let mut pages: Vec<u32> = (1..999).collect();
            pages.shuffle(rng);
            pages
        });
        let pages: Vec<_> = sources.into_iter().zip(places.iter().copied()).take(900).collect();
        let reads = [0..1, 1..3, 3..4].map(|layers| reader.begin(Read { layers, ..read_of(1, &[&holder], &pages) }));
        let layer_bytes = 900 * setup.layouts[0].layer_bytes();
        assert_eq!(reads.map(|read| read.wait().unwrap()), [layer_bytes, 2 * layer_bytes, layer_bytes]);
        assert!(pages.iter().all(|&page| reader.has(page)));
        assert!(places[900..].iter().all(|&page| reader.is_blank(page)));
    });
}

#[test]
fn ranks_that_split_heads_and_layers_differently_exchange_exactly_their_tiles() {
    on_every_path(|setup| {
        let shard = |layers, heads| Setup { layouts: vec![layout(layers, heads)], ..setup.clone() };
        let holders = [shard(0..4, 0..1), shard(0..1, 1..4), shard(1..4, 1..4)].map(|shard| shard.holding());
        let (holders, pages) = (holders.each_ref(), [(3, 9), (8, 2)]);
        for reader in [shard(0..4, 0..4), shard(0..4, 0..2), shard(2..4, 2..4)].map(|shard| shard.start()) {
            reader.begin(read_of(1, &holders, &pages)).wait().unwrap();
            assert!(pages.iter().all(|&page| reader.has(page)));
        }
        let reader = setup.start();
        for wrong in [&holders[1..], &[&holders[..], &holders[..1]].concat()] {
            assert!(matches!(reader.begin(read_of(1, wrong, &pages)).wait(), Err(ReadError::Uncovered)));
        }
    });
}

#[test]
fn a_small_read_overtakes_a_large_one_from_the_same_peer() {
    on_every_transport(|setup| {
        let MidRead { holder, reader, gate, read } = MidRead::new(&setup);
        reader.begin(read_of(2, &[&holder], &[(13, 14)])).wait().unwrap();
        reader.transport.fence(RoomId(2));
        assert!(reader.has((13, 14)) && read.is_unfinished());
        gate.open();
        read.wait().unwrap();
        assert!(DOZEN.iter().all(|&page| reader.has(page)));
    });
}

#[test]
fn a_read_that_is_spread_over_several_streams_ends_only_with_the_last() {
    on_every_wire(|setup| {
        let (setup, gate) = (Setup { pages: 36, ..setup }, Gate::before(1));
        let (holder, reader) = (Setup { gate: Some(Arc::clone(&gate)), ..setup.clone() }.holding(), setup.start());
        let pages: Vec<_> = (1..35).map(|page| (page, 35 - page)).collect();
        let read = reader.begin(read_of(1, &[&holder], &pages));
        gate.wait_until_reached();
        // A gate makes an RDMA holder stage its pages, which it does in order.
        if setup.kind != Some(TransportKind::Rdma) {
            gate.wait_until_asked_for(34);
        }
        reader.begin(read_of(2, &[&holder], &[(2, 35)])).wait().unwrap();
        assert!(read.is_unfinished());
        gate.open();
        assert_eq!(read.wait().unwrap(), pages.len() * setup.layouts[0].page_bytes());
        assert!(pages.iter().all(|&page| reader.has(page)));
    });
}

#[test]
fn a_peer_that_dies_mid_transfer_fails_the_read_and_no_other_peers() {
    on_every_wire(|setup| {
        // Another test's holder may get the dead one's port, and must not serve this reader.
        let setup = Setup { secret: "the secret of this test alone", ..setup };
        let MidRead { holder, reader, gate, read } = MidRead::new(&setup);
        let again = read_of(2, &[&holder], &[(1, 1)]);
        drop(holder);
        assert!(matches!(read.wait(), Err(ReadError::Link(_))));
        gate.open();
        assert!(matches!(reader.begin(again).wait(), Err(ReadError::Unreachable(_) | ReadError::Link(_))));
        let successor = setup.holding();
        reader.begin(read_of(3, &[&successor], &DOZEN)).wait().unwrap();
        assert!(DOZEN.iter().all(|&page| reader.has(page)));
    });
}

#[test]
fn a_peer_that_stalls_mid_transfer_fails_the_read_and_its_late_bytes_land_nowhere() {
    on_every_wire(|setup| {
        let MidRead { holder, reader, gate, read } = MidRead::new(&Setup { timeout: Duration::from_secs(2), ..setup });
        assert!(matches!(read.wait(), Err(ReadError::Link(_))));
        assert_nothing_lands_late(&holder, &reader, &gate);
    });
}

#[test]
fn a_fence_ends_a_rooms_reads_without_the_peers_help() {
    on_every_wire(|setup| {
        let MidRead { holder, reader, gate, read } = MidRead::new(&setup);
        let queued = reader.begin(read_of(1, &[&holder], &[(12, 13)]));
        reader.transport.fence(RoomId(1));
        assert!(matches!((read.wait(), queued.wait()), (Err(ReadError::Fenced), Err(ReadError::Fenced))));
        assert_nothing_lands_late(&holder, &reader, &gate);
    });
}

#[test]
fn a_revocation_cuts_its_readers_off_and_keeps_the_pages_until_they_have_left() {
    on_every_wire(|setup| {
        let MidRead { holder, reader, gate, read } = MidRead::new(&setup);
        let drained = holder.revoke();
        assert!(matches!(reader.begin(read_of(2, &[&holder], &[(1, 14)])).wait(), Err(ReadError::Refused)));
        assert!(drained.is_unfinished());
        gate.open();
        drained.wait();
        assert!(matches!(read.wait(), Err(ReadError::Link(_) | ReadError::Refused)));
    });
}

#[test]
fn a_damaged_or_stale_tile_fails_its_read() {
    on_every_path(|setup| {
        let (holder, reader, layout) = (setup.holding(), setup.start(), &setup.layouts[0]);
        let mut flipped = contents(layout, 9);
        flipped[2 * layout.layer_bytes() + layout.tile_bytes() + 77] ^= 4;
        let (checksum, identity) = (Damage::Checksum { layer: 2, head: 1 }, Damage::Identity { layer: 0, head: 0 });
        for (room, bytes, expected) in [(1, flipped, checksum), (2, contents(layout, 8), identity)] {
            holder.put(0, 9, &bytes);
            let result = reader.begin(read_of(room, &[&holder], &DOZEN)).wait();
            assert!(matches!(result, Err(ReadError::Damaged(damage)) if damage == expected), "{result:?}");
        }
        reader.begin(read_of(3, &[&holder], &DOZEN[..8])).wait().unwrap();
    });
}

#[test]
fn a_peer_with_another_secret_or_none_reads_nothing() {
    on_every_path(|setup| {
        let holder = setup.holding();
        for secret in ["another cluster's secret", ""] {
            let stranger = Setup { secret, ..setup.clone() }.start();
            let error = stranger.begin(read_of(1, &[&holder], &[(1, 1)])).wait().unwrap_err();
            assert!(error.to_string().contains("secrets differ") && stranger.is_blank(1), "{error}");
        }
    });
}

#[test]
fn what_was_not_offered_is_refused() {
    on_every_path(|setup| {
        let (holder, reader) = (setup.holding(), setup.start());
        let page = |src| read_of(src, &[&holder], &[(1, 1), (src as u32, 2)]);
        let before_a_restart = Read { export: ExportId { boot: 6, ..EXPORT }, ..page(2) };
        // With so many heads, the offset of every layer but the first is far outside the page.
        let mut inflated = holder.holder();
        inflated.layouts[0].heads = 0..u32::MAX;
        let overlong = Read { holders: Arc::new([inflated]), ..page(3) };
        for read in [page(0), page(15), page(16), page(u32::MAX.into()), before_a_restart, overlong] {
            let result = reader.begin(read.clone()).wait();
            assert!(matches!(result, Err(ReadError::Refused)), "{result:?} for {read:?}");
            assert!(reader.is_blank(1) && reader.is_blank(2));
        }
        reader.begin(page(4)).wait().unwrap();
    });
}

#[test]
fn random_bytes_at_the_port_disturb_no_transfer() {
    on_every_transport(|setup| {
        let MidRead { holder, reader, gate, read } = MidRead::new(&setup);
        let (port, rng) = (holder.holder().endpoints[0], &mut SmallRng::seed_from_u64(2));
        for _ in 0..20 {
            let mut noise = vec![0; rng.random_range(1..1400)];
            rng.fill_bytes(&mut noise);
            if port.kind == TransportKind::Quic {
                UdpSocket::bind("127.0.0.1:0").unwrap().send_to(&noise, port.address).unwrap();
                continue;
            }
            let (mut stream, mut answer) = (TcpStream::connect(port.address).unwrap(), Vec::new());
            // It may hang up at any point.
            let _ = stream.write_all(&noise).and_then(|()| stream.shutdown(Shutdown::Write));
            let _ = stream.read_to_end(&mut answer);
            assert!(answer.len() <= 32, "a stranger was told more than a nonce");
        }
        gate.open();
        read.wait().unwrap();
        assert!(DOZEN.iter().all(|&page| reader.has(page)));
    });
}

#[test]
fn workers_with_no_transport_in_common_say_which_each_has() {
    let [tcp, quic] = [TransportKind::Tcp, TransportKind::Quic].map(|kind| Setup::new(kind).holding());
    let auto = Setup { kind: None, ..Setup::new(TransportKind::Tcp) }.holding();
    let read = |reader: &Rank, holder| reader.begin(read_of(1, &[holder], &[(1, 15)])).wait();
    assert_eq!(read(&tcp, &quic).unwrap_err().to_string(), "the workers differ in --transport (tcp here, quic there)");
    for (reader, holder) in [(&quic, &tcp), (&quic, &auto), (&auto, &quic)] {
        assert!(matches!(read(reader, holder), Err(ReadError::NoCommonTransport { .. })));
    }
    assert!(quic.holder().endpoints.iter().map(|endpoint| endpoint.kind).eq([TransportKind::Quic]));
    assert!(read(&auto, &tcp).is_ok() && read(&tcp, &auto).is_ok());
}

#[test]
fn a_read_ends_only_once_its_holder_has_let_go_so_that_a_release_cuts_no_link() {
    on_every_transport(|setup| {
        let gate = Gate::after(1);
        let (holder, reader) = (Setup { gate: Some(Arc::clone(&gate)), ..setup.clone() }.holding(), setup.start());
        let read = reader.begin(read_of(1, &[&holder], &[(1, 1)]));
        gate.wait_until_reached();
        assert!(read.outlasts(Duration::from_millis(200)));
        gate.open();
        read.wait().unwrap();
        assert!(!holder.revoke().is_unfinished(), "the revocation had a reader to wait for");
    });
}
