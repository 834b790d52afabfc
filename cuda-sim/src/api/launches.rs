//! Kernel launches and occupancy queries.

use std::ffi::{c_int, c_uint, c_void};

use super::{Out, put, with_context, with_device};
use crate::device::{Function, Handle, Work};
use crate::fault::{Code, Result, ensure, fault};
use crate::generation::Generation;
use crate::memory::POISON;
use crate::ptx::Shape;

pub const MAX_THREADS: u32 = 1024;
pub const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
pub const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65535, 65535];
/// The largest cluster that every GPU with clusters allows.
const MAX_CLUSTER_BLOCKS: usize = 8;
/// The shared memory that the driver reserves in each block.
const RESERVED_SHARED_BYTES: usize = 1 << 10;
pub const SM_THREADS: usize = 2048;
const SM_BLOCKS: usize = 32;

const ATTRIBUTE_IGNORE: c_uint = 0;
const ATTRIBUTE_CLUSTER_DIMENSION: c_uint = 4;
const ATTRIBUTE_PROGRAMMATIC_SERIALIZATION: c_uint = 6;

/// A `CUlaunchAttribute`.
#[repr(C)]
struct Attribute {
    id: c_uint,
    _padding: c_uint,
    value: [u32; 16],
}

/// A `CUlaunchConfig`.
#[repr(C)]
struct Config {
    grid: [u32; 3],
    block: [u32; 3],
    dynamic_shared_bytes: u32,
    stream: Handle,
    attributes: *const Attribute,
    attribute_count: c_uint,
}

impl Config {
    /// The launch's shape, and whether it may start before the kernel ahead of it ends.
    unsafe fn read(&self, function: &Function) -> Result<(Shape, bool)> {
        ensure!(self.attribute_count == 0 || !self.attributes.is_null(), InvalidValue, "the attributes are null");
        let (mut asked, mut starts_early) = (None, false);
        for index in 0..self.attribute_count as usize {
            // SAFETY: the caller vouches for that many attributes.
            match *unsafe { &*self.attributes.add(index) } {
                Attribute { id: ATTRIBUTE_IGNORE, .. } => {}
                Attribute { id: ATTRIBUTE_CLUSTER_DIMENSION, value: [x, y, z, ..], .. } => asked = Some([x, y, z]),
                Attribute { id: ATTRIBUTE_PROGRAMMATIC_SERIALIZATION, value: [allowed, ..], .. } => {
                    starts_early = allowed != 0
                }
                Attribute { id, .. } => return Err(fault!(NotSupported, "launch attribute {id} is not modelled")),
            }
        }
        let required = function.kernel.required_cluster;
        let cluster = asked.or(required).unwrap_or([1; 3]);
        let required = required.unwrap_or(cluster);
        ensure!(cluster == required, InvalidClusterSize, "a cluster of {cluster:?}, and it requires {required:?}");
        let Self { grid, block, dynamic_shared_bytes, .. } = *self;
        let shape = Shape { grid, cluster, block, dynamic_shared_bytes };
        let fits = (1..=MAX_CLUSTER_BLOCKS).contains(&shape.cluster_blocks());
        ensure!(fits, InvalidClusterSize, "a cluster of {cluster:?} is out of range");
        if shape.cluster_blocks() > 1 {
            Generation::require_hopper("a cluster")?;
        }
        if starts_early {
            Generation::require_hopper("programmatic dependent launch")?;
        }
        Ok((shape, starts_early))
    }
}

/// Registers are not modelled, so only threads and shared memory limit occupancy.
fn blocks_per_sm(function: &Function, threads: usize, dynamic_shared_bytes: usize) -> usize {
    if dynamic_shared_bytes > function.max_dynamic_shared_bytes {
        return 0;
    }
    let each = function.kernel.static_shared_bytes() + dynamic_shared_bytes + RESERVED_SHARED_BYTES;
    (Generation::current().sm_shared_bytes / each).min(SM_THREADS / threads).min(SM_BLOCKS)
}

#[unsafe(no_mangle)]
extern "C" fn cuOccupancyMaxActiveBlocksPerMultiprocessor(
    blocks: Out<c_int>,
    function: Handle,
    threads: c_int,
    dynamic_shared_bytes: usize,
) -> Code {
    with_device(|device| {
        ensure!(threads > 0, InvalidValue, "a block of {threads} threads");
        put(blocks, blocks_per_sm(device.functions.get(function)?, threads as usize, dynamic_shared_bytes) as c_int)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuOccupancyMaxActiveClusters(
    clusters: Out<c_int>,
    function: Handle,
    config: Option<&Config>,
) -> Code {
    with_device(|device| {
        Generation::require_hopper("a cluster")?;
        let function = device.functions.get(function)?;
        // SAFETY: the caller vouches for the attributes.
        let (shape, _) = unsafe { config.ok_or_else(|| fault!(InvalidValue, "the config is null"))?.read(function) }?;
        check_shape(function, shape)?;
        let per_sm = blocks_per_sm(function, shape.threads(), shape.dynamic_shared_bytes as usize);
        put(clusters, (per_sm * Generation::current().sms / shape.cluster_blocks()) as c_int)
    })
}

fn check_shape(function: &Function, shape: Shape) -> Result {
    let Shape { grid, cluster, block, dynamic_shared_bytes } = shape;
    let within =
        |dims: [u32; 3], limits: [u32; 3]| dims.into_iter().zip(limits).all(|(dim, limit)| (1..=limit).contains(&dim));
    ensure!(within(grid, MAX_GRID), InvalidValue, "a grid of {grid:?} is out of range");
    ensure!(within(block, MAX_BLOCK), InvalidValue, "a block of {block:?} is out of range");
    let (threads, limit) = (block.iter().product::<u32>(), function.kernel.max_threads.unwrap_or(MAX_THREADS));
    ensure!(threads <= limit, InvalidValue, "a block of {threads} threads exceeds the kernel's bound of {limit}");
    let required = function.kernel.required_threads.unwrap_or(threads);
    ensure!(threads == required, InvalidValue, "a block of {threads} threads, where the kernel requires {required}");
    let (asked, allowed) = (dynamic_shared_bytes as usize, function.max_dynamic_shared_bytes);
    ensure!(asked <= allowed, InvalidValue, "{asked} bytes of dynamic shared memory, and it has opted in to {allowed}");
    let divides = grid.into_iter().zip(cluster).all(|(len, part)| len.is_multiple_of(part));
    ensure!(divides, InvalidClusterSize, "clusters of {cluster:?} do not divide a grid of {grid:?}");
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuLaunchKernel(
    function: Handle,
    grid_x: c_uint,
    grid_y: c_uint,
    grid_z: c_uint,
    block_x: c_uint,
    block_y: c_uint,
    block_z: c_uint,
    dynamic_shared_bytes: c_uint,
    stream: Handle,
    arguments: *const *const u8,
    extra: *const c_void,
) -> Code {
    let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
    let config = Config { grid, block, dynamic_shared_bytes, stream, attributes: std::ptr::null(), attribute_count: 0 };
    // SAFETY: the caller vouches for the arguments, and there are no attributes.
    unsafe { cuLaunchKernelEx(Some(&config), function, arguments, extra) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuLaunchKernelEx(
    config: Option<&Config>,
    function: Handle,
    arguments: *const *const u8,
    extra: *const c_void,
) -> Code {
    with_context(|device| {
        let config = config.ok_or_else(|| fault!(InvalidValue, "the config is null"))?;
        let function = device.functions.get(function)?;
        let kernel = function.kernel.clone();
        // SAFETY: the caller vouches for the attributes.
        let (shape, starts_early) = unsafe { config.read(function) }.map_err(|fault| fault.within(&kernel.name))?;
        check_shape(function, shape).map_err(|fault| fault.within(&kernel.name))?;
        ensure!(extra.is_null(), NotSupported, "arguments cannot be passed through `extra`");
        ensure!(kernel.params.is_empty() || !arguments.is_null(), InvalidValue, "{} needs arguments", kernel.name);
        let mut params = vec![POISON; kernel.params.last().map_or(0, |last| last.end)];
        for (index, place) in kernel.params.iter().enumerate() {
            // SAFETY: the caller vouches for a pointer to each parameter, of the size that the kernel declares.
            params[place.clone()]
                .copy_from_slice(unsafe { std::slice::from_raw_parts(*arguments.add(index), place.len()) });
        }
        device.submit(config.stream, Work::Kernel { kernel, shape, params, starts_early })
    })
}
