//! What the host has asked of the device, for tests to assert on.

use std::cell::RefCell;
use std::sync::{LazyLock, Mutex};

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Counts {
    /// Kernels, cuBLAS calls and NCCL calls submitted directly: neither captured nor replayed.
    pub launches: u64,
    pub graph_launches: u64,
    /// Calls that may block: waits, synchronous copies, copies to pageable memory, and allocations and frees that are
    /// not stream-ordered.
    pub synchronisations: u64,
    /// Copies to or from pageable memory, which a real driver may also block on.
    pub pageable_copies: u64,
}

static PROCESS: LazyLock<Mutex<Counts>> = LazyLock::new(Mutex::default);
thread_local!(static THREAD: RefCell<Counts> = RefCell::default());

pub fn count(counter: fn(&mut Counts) -> &mut u64) {
    *counter(&mut PROCESS.lock().expect("a panic ends the process")) += 1;
    THREAD.with_borrow_mut(|counts| *counter(counts) += 1);
}

impl Counts {
    pub fn of_process() -> Self {
        *PROCESS.lock().expect("a panic ends the process")
    }

    pub fn of_thread() -> Self {
        THREAD.with_borrow(|counts| *counts)
    }
}
