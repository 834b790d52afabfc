//! The CUDA back end, on the GPU that `BATON_TEST_GPU` names: a real one, or the emulator of `ci/with-cuda-sim`.

/// Ends a test, aloud, if there is no GPU to test on, and otherwise waits until it may use the GPU.
macro_rules! needs_gpu {
    () => {
        if !crate::rig::has_gpu() {
            return;
        }
        let _turn = crate::rig::take_turn();
    };
}

mod adapters;
mod attention;
#[path = "../common/mod.rs"]
mod common;
mod compiling;
mod dense;
mod kv_types;
mod latent;
mod pages;
mod passes;
mod quantized;
mod ranks;
mod recurrence;
mod refusals;
mod release;
mod rig;
mod routes;
mod sampling;
mod staging;
mod streams;
mod tiles;
mod weight_sets;
