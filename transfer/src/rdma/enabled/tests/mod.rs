//! Tests that are particular to RDMA. What every transport must do is in the conformance suite.

mod faults;
mod rig;

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use baton_hicache::trailer::Damage;

use self::rig::{Kind, Memory, PAGES, Rank, TEST_TIMEOUT, is_skipped, layout, on};
use super::RdmaTransport;
use crate::ReadError;
use crate::rdma::RdmaOptions;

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
    let holder = Rank::with(Memory::filled(Kind::Host), on(&["rxe0", "rxe1"]), TEST_TIMEOUT);
    let mut by_gpu = on(&[]);
    by_gpu.devices.by_gpu = [(2, on(&["rxe0"]).devices.common), (5, on(&["rxe0", "rxe1"]).devices.common)].into();
    for (options, gpu, used) in [
        (on(&["rxe0", "rxe1"]), None, [true, true]),
        (on(&["rxe0"]), None, [true, false]),
        (by_gpu.clone(), Some(2), [true, false]),
        (by_gpu, Some(5), [true, true]),
    ] {
        let (before, mut memory) = (packets(), Memory::empty(Kind::Host));
        memory.gpu = gpu;
        Rank::with(memory, options, TEST_TIMEOUT).assert_reads(&holder);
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

#[test]
fn pages_arrive_under_a_traffic_class_and_a_service_level() {
    if is_skipped() {
        return;
    }
    let options = RdmaOptions { traffic_class: Some(104), service_level: Some(3), ..on(&[]) };
    let holder = Rank::with(Memory::filled(Kind::Host), options.clone(), TEST_TIMEOUT);
    Rank::with(Memory::empty(Kind::Host), options, TEST_TIMEOUT).assert_reads(&holder);
}

#[test]
#[ignore = "ci/rdma runs it once it has removed the device file of rxe0"]
fn a_device_that_is_listed_and_cannot_be_opened_is_passed_over() {
    assert!(crate::rdma::ports().iter().map(|port| &port.device).eq(["rxe0", "rxe1"]));
    assert!(RdmaTransport::probe(&on(&[])).unwrap().iter().map(|choice| &choice.port.device).eq(["rxe1"]));
    let refusal = RdmaTransport::probe(&on(&["rxe0"])).unwrap_err().to_string();
    assert!(refusal.starts_with("rxe0 port 1 cannot be opened"), "{refusal}");
    Rank::new(Memory::empty(Kind::Host)).assert_reads(&Rank::new(Memory::filled(Kind::Host)));
}
