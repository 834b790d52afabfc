//! Streams, their events, and the CUDA graphs that are captured from them.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cudarc::driver::sys;

use super::{Address, Context, DeviceMemory, Handle, Result, check};

/// A queue of device work. It never waits for another stream.
pub(in crate::cuda) struct Stream {
    pub context: Arc<Context>,
    raw: Handle<sys::CUstream>,
}
freed_by!(Stream, cuStreamDestroy_v2);

impl Stream {
    /// The blocks of an `urgent` stream go before any others that have not started.
    pub fn new(context: &Arc<Context>, urgent: bool) -> Result<Self> {
        let mut raw = null_mut();
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        call!(cuStreamCreateWithPriority(&mut raw, flags, -c_int::from(urgent)))?;
        Ok(Self { context: context.clone(), raw: Handle(raw) })
    }

    pub fn raw(&self) -> sys::CUstream {
        self.raw.0
    }

    pub fn wait(&self) -> Result<()> {
        call!(cuStreamSynchronize(self.raw.0))
    }

    /// Allocates memory that later work on this stream finds full of zeros.
    pub fn zeroed(&self, bytes: usize, purpose: &str) -> Result<DeviceMemory> {
        let memory = DeviceMemory::new(&self.context, bytes, purpose)?;
        self.zero(memory.address(), bytes)?;
        Ok(memory)
    }

    pub fn zero(&self, at: Address, bytes: usize) -> Result<()> {
        if bytes == 0 { Ok(()) } else { call!(cuMemsetD8Async(at.0, 0, bytes, self.raw.0)) }
    }

    pub fn copy(&self, to: Address, from: Address, bytes: usize) -> Result<()> {
        call!(cuMemcpyDtoDAsync_v2(to.0, from.0, bytes, self.raw.0))
    }

    /// # Safety
    /// `from` must stay as it is until the stream has passed this point.
    pub unsafe fn start_upload(&self, to: Address, from: &[u8]) -> Result<()> {
        call!(cuMemcpyHtoDAsync_v2(to.0, from.as_ptr().cast(), from.len(), self.raw.0))
    }

    /// # Safety
    /// Nothing may use or free `to` until the stream has passed this point.
    pub unsafe fn start_download(&self, to: &mut [u8], from: Address) -> Result<()> {
        call!(cuMemcpyDtoHAsync_v2(to.as_mut_ptr().cast(), from.0, to.len(), self.raw.0))
    }

    /// Copies, and waits.
    pub fn upload(&self, to: Address, from: &[u8]) -> Result<()> {
        // SAFETY: the borrow lasts through the wait.
        unsafe { self.start_upload(to, from) }.and_then(|()| self.wait())
    }

    /// Copies, and waits.
    pub fn download(&self, to: &mut [u8], from: Address) -> Result<()> {
        // SAFETY: the borrow lasts through the wait.
        unsafe { self.start_download(to, from) }.and_then(|()| self.wait())
    }

    /// What `work` leaves in `memory`, which it finds full of zeros.
    pub fn result_of(&self, memory: &DeviceMemory, work: impl FnOnce() -> Result<()>) -> Result<Vec<u8>> {
        let mut bytes = vec![0; memory.bytes];
        self.zero(memory.address(), memory.bytes)?;
        work()?;
        self.download(&mut bytes, memory.address())?;
        Ok(bytes)
    }

    /// Allocates a copy of `words`.
    pub fn constant(&self, words: impl IntoIterator<Item = u32>, purpose: &str) -> Result<DeviceMemory> {
        let bytes: Vec<u8> = words.into_iter().flat_map(u32::to_le_bytes).collect();
        let memory = DeviceMemory::new(&self.context, bytes.len(), purpose)?;
        self.upload(memory.address(), &bytes)?;
        Ok(memory)
    }

    /// Allocates a copy of each of `vectors`.
    pub fn vectors<'a>(&self, vectors: impl IntoIterator<Item = &'a Vec<f32>>) -> Result<Vec<DeviceMemory>> {
        vectors.into_iter().map(|values| self.constant(values.iter().map(|x| x.to_bits()), "the weights")).collect()
    }

    /// Allocates a table of `addresses`.
    pub fn addresses(&self, addresses: impl Iterator<Item = Address>) -> Result<DeviceMemory> {
        self.constant(addresses.flat_map(Address::words), "the weights")
    }

    pub fn record(&self, event: &Event) -> Result<()> {
        call!(cuEventRecord(event.raw.0, self.raw.0))
    }

    /// Turns what `issue` puts on this stream into a graph, and runs none of it. Other threads may go on as they like.
    pub fn capture(&self, issue: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let (mut graph, mut raw) = (null_mut(), null_mut());
        call!(cuStreamBeginCapture_v2(self.raw.0, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))?;
        let issued = issue();
        let ended = call!(cuStreamEndCapture(self.raw.0, &mut graph));
        let made = issued.and(ended).and_then(|()| call!(cuGraphInstantiateWithFlags(&mut raw, graph, 0)));
        if !graph.is_null() {
            let _ = call!(cuGraphDestroy(graph));
        }
        made.map(|()| Graph { context: self.context.clone(), raw: Handle(raw) })
    }

    /// Does the allocating and the copying that the first replay of `graph` would otherwise do.
    pub fn prepare(&self, graph: &Graph) -> Result<()> {
        call!(cuGraphUpload(graph.raw.0, self.raw.0))
    }

    pub fn replay(&self, graph: &Graph) -> Result<()> {
        call!(cuGraphLaunch(graph.raw.0, self.raw.0))
    }
}

/// A point in a stream.
pub(in crate::cuda) struct Event {
    context: Arc<Context>,
    raw: Handle<sys::CUevent>,
}
freed_by!(Event, cuEventDestroy_v2);

impl Event {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        use sys::CUevent_flags::*;
        let mut raw = null_mut();
        call!(cuEventCreate(&mut raw, CU_EVENT_BLOCKING_SYNC as u32 | CU_EVENT_DISABLE_TIMING as u32))?;
        Ok(Self { context: context.clone(), raw: Handle(raw) })
    }

    /// Sleeps until the stream has passed the point last recorded, if there is one.
    pub fn wait(&self) -> Result<()> {
        call!(cuEventSynchronize(self.raw.0))
    }

    /// As [`wait`](Self::wait), but it stays awake for the first `spin` of it.
    pub fn spin_then_wait(&self, spin: Duration) -> Result<()> {
        let start = Instant::now();
        // SAFETY: the event is live.
        while start.elapsed() < spin && unsafe { sys::cuEventQuery(self.raw.0) } == sys::CUresult::CUDA_ERROR_NOT_READY
        {
            std::hint::spin_loop();
        }
        self.wait()
    }
}

/// A captured CUDA graph. It holds addresses, and does not keep their memory alive.
pub(in crate::cuda) struct Graph {
    context: Arc<Context>,
    raw: Handle<sys::CUgraphExec>,
}
freed_by!(Graph, cuGraphExecDestroy);
