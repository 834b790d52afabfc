//! Owned handles over libibverbs, for what a reliable connection needs to READ. Nothing else calls the library.
//!
//! Each handle keeps alive those that it was made from, so they are freed in the order that the library requires.

mod device;
mod library;
mod queue;
mod route;

pub use device::{Buffer, Device, Region, RemoteRegion};
pub use library::library;
pub use queue::{CompletionQueue, QueuePair, QueuePairInfo, Role, WorkRequest};

use std::ffi::c_int;
use std::io;
use std::ptr::NonNull;

/// A pointer that the library lets any thread use.
struct Handle<T>(NonNull<T>);

// SAFETY: every verb is thread-safe.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// Wraps the pointer that a verb returned. Null means that the verb failed and set `errno`.
    fn new(made: *mut T, verb: &str) -> io::Result<Self> {
        NonNull::new(made).map(Self).ok_or_else(|| failure(verb, io::Error::last_os_error()))
    }

    fn raw(&self) -> *mut T {
        self.0.as_ptr()
    }
}

/// Most verbs return an error number, and some return -1 and set `errno`.
fn check(status: c_int, verb: &str) -> io::Result<()> {
    match status {
        0 => Ok(()),
        1.. => Err(failure(verb, io::Error::from_raw_os_error(status))),
        _ => Err(failure(verb, io::Error::last_os_error())),
    }
}

fn failure(verb: &str, cause: io::Error) -> io::Error {
    io::Error::new(cause.kind(), format!("{verb}: {cause}"))
}
