//! NCCL, with a thread and a GPU for each rank.

use std::mem::MaybeUninit;
use std::sync::Arc;

use cudarc::driver::sys::{CUresult, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaGraph, CudaSlice, CudaStream, DevicePtr};
use cudarc::nccl::sys::ncclDataType_t::{ncclFloat32, ncclUint32};
use cudarc::nccl::sys::ncclResult_t::{ncclInvalidArgument, ncclInvalidUsage, ncclSuccess};
use cudarc::nccl::sys::{self, ncclComm_t, ncclDataType_t, ncclResult_t};

use crate::rig::{NO_GRAPH_FLAGS, assert_cause, assert_fails, counts, gpu};

/// More data than a socket's buffer holds.
const WORDS: usize = 100_000;

struct Rank {
    number: u32,
    stream: Arc<CudaStream>,
    communicator: ncclComm_t,
    joined: ncclResult_t,
    /// Every word is the rank's number.
    own: CudaSlice<u32>,
    all: CudaSlice<u32>,
}

fn on_gpus(gpus: &[usize], test: impl Fn(&mut Rank) + Sync) {
    let mut id = MaybeUninit::uninit();
    // SAFETY: the call fills it in.
    let id = unsafe { sys::ncclGetUniqueId(id.as_mut_ptr()).result().map(|_| id.assume_init()) }.unwrap();
    let run = |number: u32, gpu| {
        let context = CudaContext::new(gpu).unwrap();
        // SAFETY: each rank has one stream.
        unsafe { context.disable_event_tracking() };
        let (stream, mut communicator) = (context.new_stream().unwrap(), std::ptr::null_mut());
        let own = stream.clone_htod(&vec![number; WORDS]).unwrap();
        let all = stream.alloc_zeros(gpus.len() * WORDS).unwrap();
        // SAFETY: there is a place for the handle.
        let joined = unsafe { sys::ncclCommInitRank(&mut communicator, gpus.len() as i32, id, number as i32) };
        test(&mut Rank { number, stream, communicator, joined, own, all });
    };
    std::thread::scope(|scope| {
        for (number, &gpu) in (0..).zip(gpus) {
            scope.spawn(move || run(number, gpu));
        }
    });
}

impl Rank {
    fn address(&self, slice: &CudaSlice<u32>) -> *mut std::ffi::c_void {
        slice.device_ptr(&self.stream).0 as _
    }

    fn gather(&self, count: usize, data_type: ncclDataType_t) -> ncclResult_t {
        let (from, to, stream) = (self.address(&self.own), self.address(&self.all), self.stream.cu_stream().cast());
        // SAFETY: the emulator checks its arguments.
        unsafe { sys::ncclAllGather(from, to, count, data_type, self.communicator, stream) }
    }

    fn sum(&self, data_type: ncclDataType_t) -> ncclResult_t {
        let (at, stream) = (self.address(&self.own), self.stream.cu_stream().cast());
        // SAFETY: as above.
        unsafe { sys::ncclAllReduce(at, at, WORDS, data_type, sys::ncclRedOp_t::ncclSum, self.communicator, stream) }
    }

    fn send(&self, peer: i32) -> ncclResult_t {
        let stream = self.stream.cu_stream().cast();
        // SAFETY: as above.
        unsafe { sys::ncclSend(self.address(&self.own), WORDS, ncclUint32, peer, self.communicator, stream) }
    }

    fn receive(&self, peer: i32) -> ncclResult_t {
        let stream = self.stream.cu_stream().cast();
        // SAFETY: as above.
        unsafe { sys::ncclRecv(self.address(&self.own), WORDS, ncclUint32, peer, self.communicator, stream) }
    }

    /// Gathers, then captures the same.
    fn gather_and_capture(&self) -> CudaGraph {
        assert_eq!(self.gather(WORDS, ncclUint32), ncclSuccess);
        self.stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).unwrap();
        assert_eq!(self.gather(WORDS, ncclUint32), ncclSuccess);
        self.stream.end_capture(NO_GRAPH_FLAGS).unwrap().unwrap()
    }

    #[track_caller]
    fn assert_gathered(&self, of_each: &[u32]) {
        let expected = Vec::from_iter(of_each.iter().flat_map(|&word| [word; WORDS]));
        assert!(self.stream.clone_dtoh(&self.all).unwrap() == expected);
    }

    #[track_caller]
    fn assert_disagrees(&self, phrases: &[&str]) {
        assert_fails(self.stream.synchronize(), CUresult::CUDA_ERROR_LAUNCH_FAILED, phrases);
    }
}

#[test]
fn calls_run_in_stream_order_directly_and_from_a_graph_which_must_go_before_the_communicator() {
    let _gpu = gpu!();
    on_gpus(&[3, 1, 2], |rank| {
        let graph = rank.gather_and_capture();
        rank.assert_gathered(&[0, 1, 2]);
        assert_ne!(rank.sum(ncclFloat32), ncclSuccess);
        assert_eq!([rank.sum(ncclUint32), rank.gather(WORDS, ncclUint32)], [ncclSuccess; 2]);
        rank.assert_gathered(&[3, 3, 3]);
        rank.stream.memcpy_htod(&vec![rank.number; WORDS], &mut rank.own).unwrap();
        // Each passes on what it has received.
        let number = rank.number as i32;
        assert!(
            (number == 0 || rank.receive(number - 1) == ncclSuccess)
                && (number == 2 || rank.send(number + 1) == ncclSuccess)
        );
        let before = counts(true).synchronisations;
        graph.launch().unwrap();
        assert_eq!(counts(true).synchronisations, before);
        rank.assert_gathered(&[0, 0, 0]);
        // SAFETY: the emulator checks its handles.
        let abort = || unsafe { sys::ncclCommAbort(rank.communicator) };
        assert_eq!(abort(), ncclInvalidUsage);
        drop(graph);
        assert_eq!(abort(), ncclSuccess);
    });
}

#[test]
fn ranks_that_disagree_on_the_call_the_count_the_type_or_the_capture_all_fail() {
    let _gpu = gpu!();
    on_gpus(&[1, 2, 3], |rank| {
        rank.gather(if rank.number == 2 { 7 } else { 8 }, ncclUint32);
        rank.assert_disagrees(&["of 7 u32", "of 8 u32"]);
    });
    on_gpus(&[1, 2], |rank| {
        rank.gather(8, if rank.number == 0 { ncclUint32 } else { ncclFloat32 });
        rank.assert_disagrees(&["of 8 u32", "of 8 f32"]);
    });
    on_gpus(&[1, 2], |rank| {
        rank.send(1 - rank.number as i32);
        rank.assert_disagrees(&["a send from 0 to 1", "a send from 1 to 0"]);
    });
    on_gpus(&[1, 2], |rank| {
        let graph = rank.gather_and_capture();
        assert!(if rank.number == 0 { graph.launch().is_ok() } else { rank.gather(WORDS, ncclUint32) == ncclSuccess });
        rank.assert_disagrees(&["(direct)", "(captured call 1)"]);
    });
    on_gpus(&[1, 2], |rank| {
        let graphs = [rank.gather_and_capture(), rank.gather_and_capture()];
        graphs[rank.number as usize].launch().unwrap();
        rank.assert_disagrees(&["(captured call 1)", "(captured call 2)"]);
    });
}

#[test]
fn two_ranks_on_one_gpu_a_buffer_too_small_and_a_peer_that_is_not_there_are_refused() {
    let _gpu = gpu!();
    on_gpus(&[1, 1], |rank| {
        assert_eq!(rank.joined, ncclInvalidUsage);
        assert_cause(&["two ranks are on GPU 1"]);
    });
    on_gpus(&[1, 2], |rank| {
        assert_eq!([rank.gather(WORDS + 1, ncclUint32), rank.send(2)], [ncclInvalidArgument; 2]);
    });
}
