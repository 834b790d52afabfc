//! Which GPU a rank takes, and how much of its memory.

use baton_kernels::BackendError;

use crate::{EngineError, GpuConfig};

/// For the weights and L1 of all the workers on a GPU. The rest is for their activations and workspaces.
const DEFAULT_FRACTION: f64 = 0.85;
/// Attention's workspace, staging buffers and graphs are allocated after L1.
const LATER_BYTES: usize = 1 << 30;

impl GpuConfig {
    /// Ranks take the machine's `gpus` in turn, and a worker's take consecutive ones. Gives the GPU of its rank number
    /// `rank` of the `ranks` that it has on this host, and how many ranks of all workers are on that GPU.
    pub(crate) fn place(&self, gpus: usize, (rank, ranks): (usize, usize)) -> Result<(usize, usize), BackendError> {
        // With no GPU at all, the back end says more.
        let usable = gpus.saturating_sub(self.first).max(1);
        if ranks > usable && gpus > self.first {
            return Err(BackendError::Unsupported(format!(
                "{ranks} ranks on this host need a GPU each, and the driver shows {usable} from GPU {} on",
                self.first
            )));
        }
        let (turn, seats) = ((self.seat.0 + rank) % usable, self.seat.1.max(self.seat.0 + ranks));
        Ok((self.first + turn, (seats - turn).div_ceil(usable)))
    }

    fn fraction(&self, sharers: usize) -> f64 {
        self.memory_fraction.unwrap_or(DEFAULT_FRACTION / sharers as f64)
    }

    /// How much more a rank may take, once `weights` bytes are loaded and the GPU has `free` of its `total` bytes left.
    pub(crate) fn room(&self, sharers: usize, (free, total): (usize, usize), weights: usize) -> usize {
        let share = ((total as f64 * self.fraction(sharers)) as usize).saturating_sub(weights);
        share.min(free.saturating_sub(LATER_BYTES.min(total / 16)))
    }

    /// The pages of L1, once `weights` bytes are loaded and the GPU has `free` of its `total` bytes left.
    pub(crate) fn pool_pages(
        &self,
        sharers: usize,
        (free, total): (usize, usize),
        weights: usize,
        page_bytes: usize,
    ) -> Result<usize, EngineError> {
        // One of them is the scratch page.
        match self.room(sharers, (free, total), weights) / page_bytes {
            0 | 1 => Err(EngineError::NoRoomOnGpu {
                weights_mib: weights >> 20,
                total_mib: total >> 20,
                free_mib: free >> 20,
                fraction: self.fraction(sharers),
            }),
            pages => Ok(pages - 1),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: usize = 1 << 30;

    fn config(first: usize, seat: (usize, usize), memory_fraction: Option<f64>) -> GpuConfig {
        GpuConfig { first, seat, memory_fraction, deterministic: false, decode_graphs: true, prefill_graphs: true }
    }

    #[test]
    fn workers_take_the_gpus_in_turn_and_know_who_shares_theirs() {
        let places = |first, workers, gpus| {
            Vec::from_iter((0..workers).map(|at| config(first, (at, workers), None).place(gpus, (0, 1)).unwrap()))
        };
        assert_eq!(places(0, 2, 1), [(0, 2), (0, 2)]);
        assert_eq!(places(0, 3, 2), [(0, 2), (1, 1), (0, 2)]);
        assert_eq!(places(6, 2, 8), [(6, 1), (7, 1)]);
        assert_eq!(places(3, 1, 2), [(3, 1)], "a GPU that is not there is left for the back end to name");
    }

    #[test]
    fn a_workers_ranks_take_consecutive_gpus_and_never_share_one() {
        let places = |seat, ranks, gpus| {
            (0..ranks).map(|rank| config(1, seat, None).place(gpus, (rank, ranks))).collect::<Result<Vec<_>, _>>()
        };
        assert_eq!(places((0, 1), 2, 8).unwrap(), [(1, 1), (2, 1)]);
        assert_eq!(places((2, 5), 3, 8).unwrap(), [(3, 1), (4, 1), (5, 1)]);
        assert_eq!(places((2, 5), 3, 4).unwrap(), [(3, 1), (1, 2), (2, 2)]);
        assert!(places((0, 1), 3, 3).unwrap_err().to_string().contains("3 ranks on this host need a GPU each"));
    }

    #[test]
    fn the_pool_is_what_the_weights_leave_of_the_fraction_and_of_the_free_memory() {
        let pages =
            |fraction, sharers, free| config(0, (0, 1), fraction).pool_pages(sharers, (free, 80 * GIB), 16 * GIB, GIB);
        assert_eq!(pages(Some(0.5), 1, 64 * GIB).unwrap(), 23);
        assert_eq!(pages(None, 2, 64 * GIB).unwrap(), 17);
        assert_eq!(pages(None, 1, 10 * GIB).unwrap(), 8);
        assert!(pages(Some(0.2), 1, 64 * GIB).unwrap_err().to_string().contains("--mem-fraction-static is 0.20"));
    }
}
