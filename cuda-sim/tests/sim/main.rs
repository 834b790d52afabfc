//! The emulator, driven through cudarc as the back end drives it. Run under `ci/with-cuda-sim`.

mod blas;
mod dependent_launch;
mod graphs;
mod hopper;
mod hopper_rig;
mod kernel_faults;
mod language;
mod nccl;
mod rig;
mod streams;
mod triton;
mod triton_hopper;
