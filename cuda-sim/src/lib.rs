//! The CUDA emulator: a `libcuda`, `libcublas` and `libnccl` that interpret PTX, so that testing the CUDA back end
//! needs no GPU.
//!
//! It takes every liberty that CUDA allows a device, and reports what CUDA leaves undefined:
//! - work runs only when the host waits for it, and only what that wait depends on;
//! - memory starts as NaN, its addresses are never reused, and every access is checked;
//! - PTX that it does not know is refused by name when a module loads, never guessed at.
//!
//! `api` is the C surface, `device` orders the work, and `ptx` runs kernels. Nothing is exported to Rust.

mod api;
mod device;
mod fault;
mod generation;
mod memory;
mod ptx;
mod tensor_map;
