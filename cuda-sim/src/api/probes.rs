//! Functions beyond CUDA's, through which tests inspect and steer the emulator.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};
use std::sync::atomic::{AtomicBool, Ordering};

use crate::device::Counts;
use crate::generation::Generation;

pub static NETWORK_FAILED: AtomicBool = AtomicBool::new(false);
thread_local!(static LAST_CAUSE: RefCell<CString> = RefCell::default());

pub fn remember(cause: String) {
    // Callers free their resources from thread-local destructors too.
    let _ = LAST_CAUSE.try_with(|last| last.replace(CString::new(cause).unwrap_or_default()));
}

#[unsafe(no_mangle)]
extern "C" fn batonSimCounts(this_thread_only: c_int) -> Counts {
    if this_thread_only == 0 { Counts::of_process() } else { Counts::of_thread() }
}

/// Makes this process's communicators report a failure of the network, or stop doing so. Their calls go on as before.
#[unsafe(no_mangle)]
extern "C" fn batonSimFailNetwork(has_failed: c_int) {
    NETWORK_FAILED.store(has_failed != 0, Ordering::Relaxed);
}

/// Overrides `BATON_SIM_GENERATION`. No context may be retained.
#[unsafe(no_mangle)]
extern "C" fn batonSimSetGeneration(number: u32) {
    Generation::choose(number);
}

/// The cause of this thread's last failed call, valid until its next.
#[unsafe(no_mangle)]
pub extern "C" fn batonSimLastCause() -> *const c_char {
    LAST_CAUSE.with_borrow(|cause| cause.as_ptr())
}
