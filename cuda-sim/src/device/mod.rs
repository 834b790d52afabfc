//! A GPU, as one process sees it: its memory, its handles and the work that waits on its streams.
//!
//! One lock covers all of it, and work runs under that lock on the thread that waits for it.

mod capture;
mod counts;
mod gemm;
mod graph;
mod nccl;
mod streams;
mod work;

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};
use std::time::Duration;

pub use capture::CaptureMode;
pub use counts::{Counts, count};
pub use gemm::{Gemm, Matrix};
pub use graph::Node;
pub use nccl::{Communicator, Operation, Payload};
pub use streams::{Event, Stream};
pub use work::Work;

use crate::fault::{Fault, Result, fault};
use crate::memory::Memory;
use crate::ptx::{Kernel, Module};

pub const GPUS: usize = 8;

/// An opaque pointer to the caller. Handles are never reused, so a stale one is always noticed.
pub type Handle = usize;
pub const LEGACY_STREAM: Handle = 0;

pub struct HandleTable<T>(HashMap<Handle, T>);

impl<T> Default for HandleTable<T> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<T> HandleTable<T> {
    pub fn add(&mut self, value: T) -> Handle {
        static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
        let handle = NEXT.fetch_add(16, Ordering::Relaxed);
        self.0.insert(handle, value);
        handle
    }

    pub fn get(&mut self, handle: Handle) -> Result<&mut T> {
        self.0.get_mut(&handle).ok_or_else(|| Self::stale(handle))
    }

    pub fn remove(&mut self, handle: Handle) -> Result<T> {
        self.0.remove(&handle).ok_or_else(|| Self::stale(handle))
    }

    pub fn find(&self, test: impl Fn(&T) -> bool) -> Option<Handle> {
        self.0.iter().find(|(_, value)| test(value)).map(|(handle, _)| *handle)
    }

    pub fn retain(&mut self, mut keep: impl FnMut(&T) -> bool) {
        self.0.retain(|_, value| keep(value));
    }

    fn stale(handle: Handle) -> Fault {
        let kind = std::any::type_name::<T>().rsplit("::").next().unwrap_or_default();
        fault!(InvalidHandle, "{handle:#x} is not a live {kind}")
    }
}

pub struct Function {
    pub module: Handle,
    pub kernel: Arc<Kernel>,
    pub max_dynamic_shared_bytes: usize,
}

/// Captured nodes, in an order that respects their dependencies.
#[derive(Clone)]
pub struct Graph(pub Arc<[Node]>);

#[derive(Default)]
pub struct Blas {
    pub stream: Handle,
    pub workspace: Option<(u64, usize)>,
}

#[derive(Default)]
pub struct Device {
    pub memory: Memory,
    pub modules: HandleTable<Module>,
    pub functions: HandleTable<Function>,
    pub streams: HandleTable<Stream>,
    pub events: HandleTable<Event>,
    pub graphs: HandleTable<Graph>,
    pub executables: HandleTable<Graph>,
    pub blas: HandleTable<Blas>,
    pub communicators: HandleTable<Communicator>,
    /// How many times the primary context is retained.
    pub retains: usize,
    /// The fault of work that ran. Every call fails with it until the context is released.
    pub sticky: Option<Fault>,
    /// The captures in progress, by the stream on which each began.
    captures: HashMap<Handle, capture::Capture>,
    /// Time spent running work, which is the clock that events read.
    busy: Duration,
}

impl Device {
    pub fn lock(ordinal: usize) -> MutexGuard<'static, Self> {
        static DEVICES: LazyLock<[Mutex<Device>; GPUS]> = LazyLock::new(Default::default);
        DEVICES[ordinal].lock().expect("a panic ends the process")
    }

    /// Starts a new primary context, which keeps nothing of the last.
    pub fn reset(&mut self) {
        self.memory.free_all();
        *self = Self { memory: std::mem::take(&mut self.memory), ..Self::default() };
        self.streams.0.insert(LEGACY_STREAM, Stream::new(false));
    }
}
