//! The CPU back end against the scalar reference, and the reference against exact arithmetic.

mod accuracy;
mod model;
mod passes;
mod refusals;
mod rig;
mod sampling;
