//! NCCL, loaded at run time, and an owned communicator.

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::ptr::null_mut;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::sync::{Arc, LazyLock};
use std::thread::JoinHandle;
use std::time::Duration;

use cudarc::driver::sys::CUstream;
use cudarc::nccl::sys::ncclDataType_t::{self, ncclBfloat16, ncclUint32};
use cudarc::nccl::sys::{ncclComm_t, ncclRedOp_t, ncclUniqueId};

use super::completion::{StepAborter, spawn};
use super::driver::{Address, Context, Result, Stream};
use super::library::functions;
use crate::BackendError;

const FILE: &str = "libnccl.so.2";
const WATCH_INTERVAL: Duration = Duration::from_millis(250);

/// The unique id by which the ranks of a communicator find each other.
pub(super) type Id = [u8; size_of::<ncclUniqueId>()];

// A result is an integer, since a later NCCL may add codes.
functions! {
    Nccl;
    ncclGetErrorString(c_uint) -> *const c_char;
    ncclGetLastError(ncclComm_t) -> *const c_char;
    ncclGetUniqueId(*mut ncclUniqueId) -> c_uint;
    ncclCommInitRank(*mut ncclComm_t, c_int, ncclUniqueId, c_int) -> c_uint;
    ncclCommAbort(ncclComm_t) -> c_uint;
    ncclCommGetAsyncError(ncclComm_t, *mut c_uint) -> c_uint;
    ncclAllGather(Address, Address, usize, ncclDataType_t, ncclComm_t, CUstream) -> c_uint;
    ncclAllReduce(Address, Address, usize, ncclDataType_t, ncclRedOp_t, ncclComm_t, CUstream) -> c_uint;
    ncclSend(Address, usize, ncclDataType_t, c_int, ncclComm_t, CUstream) -> c_uint;
    ncclRecv(Address, usize, ncclDataType_t, c_int, ncclComm_t, CUstream) -> c_uint;
}

/// Calls NCCL and names the function in the error.
macro_rules! call {
    ($nccl:expr, $function:ident($($argument:expr),*)) => {
        // SAFETY: every use passes live handles, and no host memory but places for the outputs.
        $nccl.check(stringify!($function), unsafe { ($nccl.$function)($($argument),*) })
    };
}

impl Nccl {
    /// The library, or what to install.
    pub fn get() -> Result<&'static Self> {
        static NCCL: LazyLock<Result<Nccl>> = LazyLock::new(|| Nccl::load(FILE));
        NCCL.as_ref().map_err(Clone::clone)
    }

    fn load(file: &str) -> Result<Self> {
        Self::find(file).map_err(|cause| {
            BackendError::Unsupported(format!(
                "several ranks need NCCL 2.13 or later ({cause}): install NVIDIA's libnccl2 package or the \
                 `nvidia-nccl-cu13` wheel (`nvidia-nccl-cu12` for a driver before 580), and put its lib folder on \
                 LD_LIBRARY_PATH"
            ))
        })
    }

    fn check(&self, function: &str, result: c_uint) -> Result<()> {
        if result == 0 {
            return Ok(());
        }
        // SAFETY: both return strings of NCCL's own, and the second ignores its argument.
        let [kind, cause] = unsafe {
            [(self.ncclGetErrorString)(result), (self.ncclGetLastError)(null_mut())]
                .map(|text| CStr::from_ptr(text).to_string_lossy())
        };
        Err(BackendError::Device(format!("{function}: {kind}: {cause}")))
    }

    pub fn new_id(&self) -> Result<Id> {
        let mut id = ncclUniqueId { internal: [0; _] };
        call!(self, ncclGetUniqueId(&mut id))?;
        Ok(id.internal.map(|byte| byte.to_ne_bytes()[0]))
    }
}

/// Some ranks, each on a GPU of its own. Its calls are queued on a stream. Those that take `words` move 32 bits whatever
/// those hold.
///
/// Graphs that hold its calls must be dropped before it, or NCCL waits for them for ever.
pub(super) struct Communicator {
    nccl: &'static Nccl,
    context: Arc<Context>,
    raw: ncclComm_t,
    /// Runs until its sender is dropped.
    watcher: Option<(Sender<()>, JoinHandle<()>)>,
}

// SAFETY: a communicator may move between threads, and this one is not `Sync`.
unsafe impl Send for Communicator {}

impl Communicator {
    /// Returns once all `ranks` have called it.
    ///
    /// When NCCL's network fails, its kernels wait on, and it tells only those who ask. So a thread asks, and fails the
    /// step through `aborter`.
    pub fn new(context: &Arc<Context>, id: Id, ranks: usize, rank: usize, aborter: StepAborter) -> Result<Self> {
        let (nccl, mut raw) = (Nccl::get()?, null_mut());
        let id = ncclUniqueId { internal: id.map(|byte| c_char::from_ne_bytes([byte])) };
        context.bind()?;
        call!(nccl, ncclCommInitRank(&mut raw, ranks as c_int, id, rank as c_int))?;
        let mut communicator = Self { nccl, context: context.clone(), raw, watcher: None };
        let ((stop, stopped), raw) = (channel(), raw as usize);
        let watch = move || {
            while stopped.recv_timeout(WATCH_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                let mut state = 0;
                let asked = call!(nccl, ncclCommGetAsyncError(raw as ncclComm_t, &mut state));
                if let Err(error) = asked.and_then(|()| nccl.check("NCCL has failed", state)) {
                    aborter.fail(error);
                }
            }
        };
        communicator.watcher = Some((stop, spawn("nccl-watcher", watch)?));
        Ok(communicator)
    }

    /// Every rank gives the same number of `words`, and gets those of all, in the order of the ranks.
    pub fn all_gather(&self, stream: &Stream, own: Address, all: Address, words: usize) -> Result<()> {
        call!(self.nccl, ncclAllGather(own, all, words, ncclUint32, self.raw, stream.raw()))
    }

    /// Adds the ranks' words as integers, in place. Where all ranks but one have zero, that is an exact copy.
    pub fn merge_words(&self, stream: &Stream, at: Address, words: usize) -> Result<()> {
        call!(self.nccl, ncclAllReduce(at, at, words, ncclUint32, ncclRedOp_t::ncclSum, self.raw, stream.raw()))
    }

    /// Adds the ranks' `values` of bf16, in place. NCCL chooses the order, and gives every rank the same bits.
    pub fn all_reduce(&self, stream: &Stream, at: Address, values: usize) -> Result<()> {
        call!(self.nccl, ncclAllReduce(at, at, values, ncclBfloat16, ncclRedOp_t::ncclSum, self.raw, stream.raw()))
    }

    /// The stream goes on only once `rank` is receiving.
    pub fn send(&self, stream: &Stream, from: Address, words: usize, rank: usize) -> Result<()> {
        call!(self.nccl, ncclSend(from, words, ncclUint32, rank as c_int, self.raw, stream.raw()))
    }

    pub fn receive(&self, stream: &Stream, to: Address, words: usize, rank: usize) -> Result<()> {
        call!(self.nccl, ncclRecv(to, words, ncclUint32, rank as c_int, self.raw, stream.raw()))
    }
}

impl Drop for Communicator {
    /// Aborts the communicator. Destroying it instead would wait for the other ranks, which may be gone.
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.watcher.take() {
            drop(stop);
            let _ = thread.join();
        }
        let _ = self.context.bind().and_then(|()| call!(self.nccl, ncclCommAbort(self.raw)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_library_is_named_with_what_to_install() {
        let Err(BackendError::Unsupported(text)) = Nccl::load("libnccl-absent.so.2") else { panic!("it loaded") };
        assert!(text.contains("libnccl-absent.so.2") && text.contains("`nvidia-nccl-cu13` wheel"), "{text}");
    }
}
