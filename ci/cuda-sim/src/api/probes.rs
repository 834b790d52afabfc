//! What tests may ask of the stand-in, beyond CUDA.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};

use crate::device::Counts;

thread_local!(static LAST_CAUSE: RefCell<CString> = RefCell::default());

pub fn remember(cause: String) {
    // Callers free their resources from thread-local destructors too.
    let _ = LAST_CAUSE.try_with(|last| last.replace(CString::new(cause).unwrap_or_default()));
}

#[unsafe(no_mangle)]
extern "C" fn batonSimCounts(this_thread_only: c_int) -> Counts {
    if this_thread_only == 0 { Counts::of_process() } else { Counts::of_thread() }
}

/// The cause of this thread's last failed call, valid until its next.
#[unsafe(no_mangle)]
pub extern "C" fn batonSimLastCause() -> *const c_char {
    LAST_CAUSE.with_borrow(|cause| cause.as_ptr())
}
