//! What is particular to RDMA. What every transport must do is in the conformance suite.

mod faults;
mod rig;

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use baton_hicache::trailer::Damage;

use self::rig::{Kind, Memory, PAGES, PATIENCE, Rank, is_skipped, layout, on};
use crate::ReadError;

const KINDS: [Kind; 4] = [Kind::Host, Kind::Staged, Kind::Mapped, Kind::Unmapped];

#[test]
fn an_arena_is_copied_through_a_buffer_only_if_the_nic_cannot_reach_it() {
    if is_skipped() {
        return;
    }
    let is_direct = |kind| matches!(kind, Kind::Host | Kind::Mapped);
    let pairs =
        KINDS.map(|kind| (kind, kind)).into_iter().chain([(Kind::Host, Kind::Staged), (Kind::Staged, Kind::Host)]);
    for (from, to) in pairs {
        let (holder, reader) = (Rank::new(Memory::filled(from)), Rank::new(Memory::empty(to)));
        reader.assert_reads(&holder);
        assert_eq!(holder.memory.reads.load(Relaxed) == 0, is_direct(from), "{from:?}");
        assert_eq!(reader.memory.writes.load(Relaxed) == 0, is_direct(to), "{to:?}");
        assert_eq!(reader.memory.flushes.load(Relaxed), reader.memory.reads.load(Relaxed), "{to:?}");
    }
}

#[test]
fn a_flipped_bit_is_found_in_every_kind_of_memory() {
    if is_skipped() {
        return;
    }
    let holder = Rank::new(Memory::filled(Kind::Host));
    holder.memory.change(PAGES - 1, |bytes| bytes[layout().page_bytes() - 100] ^= 1);
    for kind in KINDS {
        let result = Rank::new(Memory::empty(kind)).read(holder.address());
        assert!(matches!(result, Err(ReadError::Damaged(Damage::Checksum { layer: 9, head: 1 }))), "{result:?}");
    }
}

#[test]
fn a_read_is_spread_over_the_nics_that_both_ends_have() {
    if is_skipped() {
        return;
    }
    if crate::rdma::ports().iter().all(|port| port.device != "rxe1") {
        return rig::skip("there is no second device, rxe1");
    }
    let packets = || {
        // The kernel caches a counter for this long.
        std::thread::sleep(Duration::from_millis(50));
        ["rxe0", "rxe1"].map(|device| {
            let file = format!("/sys/class/infiniband/{device}/ports/1/hw_counters/sent_pkts");
            std::fs::read_to_string(file).unwrap().trim().parse::<usize>().unwrap()
        })
    };
    // Each NIC starts with two batches of six pages. The rest go to whichever is free first.
    let least = 12 * layout().page_bytes() / 4096;
    let holder = Rank::with(Memory::filled(Kind::Host), on(&["rxe0", "rxe1"]), PATIENCE);
    for (devices, used) in [(&["rxe0", "rxe1"][..], [true, true]), (&["rxe0"], [true, false])] {
        let before = packets();
        Rank::with(Memory::empty(Kind::Host), on(devices), PATIENCE).assert_reads(&holder);
        let after = packets();
        assert_eq!([0, 1].map(|nic| after[nic] - before[nic] >= least), used, "from {before:?} to {after:?}");
    }
}

#[test]
fn a_link_is_kept_for_the_next_read() {
    if is_skipped() {
        return;
    }
    let (holder, reader) = (Rank::new(Memory::filled(Kind::Host)), Rank::new(Memory::empty(Kind::Host)));
    let links = || {
        reader.assert_reads(&holder);
        let idle = reader.transport.client.pool.idle.lock().unwrap();
        idle.iter().map(|(.., link)| link.stream.local_addr().unwrap()).collect::<Vec<_>>()
    };
    let first = links();
    assert_eq!((first.len(), links()), (1, first));
}
