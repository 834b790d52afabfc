//! What the CPU back end takes from the system and gives back. The one test has its process to itself, since it measures and
//! limits that process's memory.
#![cfg(target_os = "linux")]

mod common;

use baton_batch::{AdapterId, Batch, Chunk, WeightsId};
use baton_fixtures::{PROJECTIONS, SeededLora};
use baton_kernels::cpu::{Cpu, CpuOptions};
use baton_kernels::{Backend, BackendError};
use baton_models::Lora;

use self::common::{Model, Rig};

const MIB: usize = 1 << 20;

/// A field of the process's status, in bytes.
fn status(field: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.split_whitespace().next().unwrap().parse::<usize>().unwrap() << 10
}

/// Runs `body` while the process can map only `room` more bytes.
fn with_room<T>(room: usize, body: impl FnOnce() -> T) -> T {
    let mut old = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: each pointer is to a whole limit.
    unsafe {
        assert_eq!(libc::getrlimit(libc::RLIMIT_AS, &mut old), 0);
        let limit = libc::rlimit { rlim_cur: (status("VmSize:") + room) as _, ..old };
        assert_eq!(libc::setrlimit(libc::RLIMIT_AS, &limit), 0);
        let result = body();
        assert_eq!(libc::setrlimit(libc::RLIMIT_AS, &old), 0);
        result
    }
}

#[test]
fn weights_and_adapters_give_their_memory_back_and_a_load_that_finds_none_fails() {
    let (model, folder) = (Model::plain([512, 2048, 8, 8, 64, 512]), tempfile::tempdir().unwrap());
    SeededLora::new(1, 192, PROJECTIONS).write_for(model.program.tensors(), folder.path());
    let adapter = Lora::open(folder.path(), model.architecture()).unwrap().for_program(&model.program).unwrap();
    let options = CpuOptions { threads: 2, spin: false, isa: None };
    let mut rig = Rig::with_pages(&model, &[9, 9], |program| Cpu::new(program, &model, model.capacity, options));
    let (loader, bytes) = (rig.backend.loader(), rig.backend.weight_bytes());

    let mut after_each = Vec::new();
    for round in 1..10 {
        let before = status("VmRSS:");
        drop(rig.backend.remove_weights(WeightsId(round - 1)).unwrap());
        drop(rig.backend.remove_adapter(AdapterId(0)));
        after_each.push([status("VmRSS:"), status("VmSize:")]);
        assert!(bytes > 10 * MIB && status("VmRSS:") + bytes - MIB <= before, "round {round}");
        rig.backend.install_weights(WeightsId(round), loader.weights(&model, &mut |_| Ok(None)).unwrap()).unwrap();
        rig.backend.install_adapter(AdapterId(0), loader.adapter(&adapter).unwrap()).unwrap();
        let chunks = vec![Chunk { adapter: Some(AdapterId(0)), ..rig.rows(0, 0, 3) }];
        rig.issue(&Batch { chunks, weights: WeightsId(round), ..Batch::default() })();
    }
    // The allocator takes a few rounds to settle. A leak of either kind would be over 5 MiB in each round.
    let (settled, last) = (after_each[2], after_each[8]);
    assert!(last[0] < settled[0] + 8 * MIB && last[1] < settled[1] + 8 * MIB, "{after_each:?}");

    let weights = with_room(256 * MIB, || loader.weights(&model, &mut |_| Ok(None)));
    assert!(matches!(weights, Err(BackendError::OutOfMemory(_))), "{weights:?}");
    let packed = with_room(2 * MIB, || loader.adapter(&adapter));
    assert!(matches!(packed, Err(BackendError::OutOfMemory(_))), "{packed:?}");
}
