//! A KV pool on a GPU with no model beside it, for measuring transfers.

use std::sync::Arc;

use baton_hicache::{KvMemory, Layout};

use super::arena::DeviceArena;
use super::driver::{Result, Stream};
use super::gpu::Gpu;
use super::group::TokenBytes;
use super::tiles::TileKernels;
use crate::ceilings::best_rate;

/// One arena, as a worker's back end would allocate it.
pub struct BarePool {
    arena: Arc<DeviceArena>,
    stream: Stream,
    /// The GPU, its driver and NVRTC.
    pub device: String,
}

impl BarePool {
    /// Allocates `pages` pages on GPU `ordinal`.
    pub fn new(ordinal: usize, layout: &Layout, pages: usize) -> Result<Self> {
        let gpu = Gpu::open(ordinal)?;
        let stream = Stream::new(&gpu.context, false)?;
        let kernels = TileKernels::load(&gpu, &stream, layout, TokenBytes::unscaled(layout))?;
        let arena = DeviceArena::new(&kernels, &stream, layout, pages)?;
        Ok(Self { arena: Arc::new(arena), stream, device: gpu.description })
    }

    /// The arena, as a transport sees it.
    pub fn memory(&self) -> Arc<dyn KvMemory> {
        self.arena.clone()
    }

    /// Has the driver copy the first half of the pages over the second, and gives the bytes read and written in a second.
    pub fn measure_copy(&self) -> Result<f64> {
        /// This many copies are queued at once, so that the wait at their end counts for little.
        const COPIES: usize = 8;
        let (from, bytes) = (self.arena.address(), self.arena.pages() / 2 * self.arena.layout().page_bytes());
        self.stream.context.bind()?;
        best_rate(2 * COPIES * bytes, || {
            (0..COPIES).try_for_each(|_| self.stream.copy(from.plus(bytes), from, bytes))?;
            self.stream.wait()
        })
    }
}
