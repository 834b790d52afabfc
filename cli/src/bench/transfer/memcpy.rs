//! The rate of a plain copy within one process, which is the yardstick for shared memory on the CPU.

use std::time::Instant;

use baton_hicache::huge_pages::AlignedMap;

use super::Args;

/// As many as a transport has for one read.
const MOST_THREADS: usize = 4;

/// Bytes copied in a second, as medians.
pub struct MemcpyRates {
    pub on_one_thread: f64,
    pub threads: usize,
    pub on_all_threads: f64,
}

/// Each thread copies one contiguous share of `bytes`, between huge pages.
pub fn rates(args: &Args, bytes: usize) -> anyhow::Result<MemcpyRates> {
    let memory = AlignedMap::private(2 * bytes)?;
    // SAFETY: the memory is new, and of this size.
    let (from, to) = unsafe { std::slice::from_raw_parts_mut(memory.base(), 2 * bytes) }.split_at_mut(bytes);
    from.fill(1);
    let mut rate = |threads: usize| {
        let seconds = args.time(|| {
            let (share, began) = (bytes.div_ceil(threads), Instant::now());
            std::thread::scope(|scope| {
                for (to, from) in to.chunks_mut(share).zip(from.chunks(share)) {
                    scope.spawn(|| to.copy_from_slice(from));
                }
            });
            Ok(began.elapsed().as_secs_f64())
        })?;
        anyhow::Ok(bytes as f64 / seconds[seconds.len() / 2])
    };
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS);
    Ok(MemcpyRates { on_one_thread: rate(1)?, threads, on_all_threads: rate(threads)? })
}
