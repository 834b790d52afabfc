//! The roofline: the measured peak rates that a kernel is judged against.

use std::time::Instant;

use crate::BackendError;

const ATTEMPTS: usize = 7;

/// The best that a device was measured to do.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ceilings {
    /// A multiply and an add count as two.
    pub flops_per_second: f64,
    /// The same for bare f32 FMAs, where that is measured. It limits the kernels that cannot round their operands.
    pub f32_flops_per_second: Option<f64>,
    /// The same for dot products of 8-bit integers, where those are used.
    pub integer_ops_per_second: Option<f64>,
    /// Bandwidth to and from main memory.
    pub bytes_per_second: f64,
}

/// `amount` over the time of the fastest of several runs of `work`.
pub(crate) fn best_rate(
    amount: usize,
    mut work: impl FnMut() -> Result<(), BackendError>,
) -> Result<f64, BackendError> {
    (0..ATTEMPTS).try_fold(0f64, |best, _| {
        let start = Instant::now();
        work().map(|()| best.max(amount as f64 / start.elapsed().as_secs_f64()))
    })
}
