//! LoRA adapters on the device, and their part of a plan.

mod image;
mod kernels;

use std::collections::BTreeMap;
use std::sync::Arc;

pub(super) use self::image::Image;
use self::kernels::TILE_ROWS;
pub(super) use self::kernels::{AdapterKernels, Form, GATED_ROWS, Product, StepAdapters, source};
use super::driver::{Address, DeviceMemory};
use super::plan::Plan;
use super::resident::Resident;

pub(super) struct DeviceAdapter {
    /// Its [`Image`].
    pub memory: DeviceMemory,
    /// Adapters that exist at the same time have the same one, so it is freed with the last of them.
    pub kernels: Arc<AdapterKernels>,
}

/// Groups a plan's rows by their chunks' `adapters`, and returns the place of those `RowTiles` in bytes.
///
/// It must be the first to add to the plan. The place then depends only on the padded rows, so a graph can hold it.
pub(super) fn plan(plan: &mut Plan, adapters: &[Option<&Resident<DeviceAdapter>>]) -> usize {
    let mut rows_by_adapter = BTreeMap::<u64, Vec<u32>>::new();
    for (adapter, ends) in adapters.iter().zip(plan.qo_indptr.windows(2)) {
        if let Some(adapter) = adapter {
            rows_by_adapter.entry(adapter.memory.address().0).or_default().extend(ends[0]..ends[1]);
        }
    }
    let mut words = vec![0; 4];
    for (address, rows) in rows_by_adapter {
        for tile in rows.chunks(TILE_ROWS) {
            words[0] += 1;
            words.extend(Address(address).words().into_iter().chain([tile.len() as u32, 0]));
            words.extend((0..TILE_ROWS).map(|at| tile[at.min(tile.len() - 1)]));
        }
    }
    size_of::<u32>() * plan.append(words) as usize
}
