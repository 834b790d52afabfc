//! Divides the cores among the ranks that are computing.

/// What a rank asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Demand {
    /// The threads that it has.
    pub threads: usize,
    /// Whether it uses them all in any case, because the user has set their number.
    pub is_fixed: bool,
    /// Whether its pass samples tokens. Any other pass only computes prompts.
    pub samples: bool,
}

/// The threads that each of the `busy` ranks may use. A rank is its slot, which breaks ties, and its demand.
///
/// Each gets at least one. Of what the fixed ones leave, ranks that sample get half together, or equal shares with the
/// others if that is more. So however many prompts arrive, decode loses at most half of the cores to them.
pub fn divide(cores: usize, busy: &[(usize, Demand)]) -> Vec<usize> {
    let count = |samples| busy.iter().filter(|(_, it)| !it.is_fixed && it.samples == samples).count().max(1);
    let (sampling, prefilling) = (count(true), count(false));
    let mut threads: Vec<_> = busy.iter().map(|(_, it)| if it.is_fixed { it.threads } else { 1 }).collect();
    for _ in threads.iter().sum()..cores {
        let wanting = threads.iter_mut().zip(busy).filter(|(given, (_, demand))| **given < demand.threads);
        let neediest = wanting.min_by_key(|(given, (slot, demand))| {
            let price = if demand.samples { sampling.min(prefilling) } else { prefilling };
            (**given * price, !demand.samples, *slot)
        });
        let Some((given, _)) = neediest else { break };
        *given += 1;
    }
    threads
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decode_keeps_half_of_the_cores_and_no_core_that_is_wanted_stays_idle() {
        let prefill = |threads| Demand { threads, is_fixed: false, samples: false };
        let decode = |threads| Demand { samples: true, ..prefill(threads) };
        let fixed = |demand| Demand { is_fixed: true, ..demand };
        for (cores, demands, expected) in [
            (2, &[prefill(2)][..], &[2][..]),
            (2, &[prefill(2), decode(2)], &[1, 1]),
            (1, &[prefill(1), decode(1)], &[1, 1]),
            (3, &[prefill(3), decode(3)], &[1, 2]),
            (8, &[prefill(8), prefill(8), prefill(8)], &[3, 3, 2]),
            (8, &[prefill(8), prefill(8), prefill(8), prefill(8), decode(8)], &[1, 1, 1, 1, 4]),
            (8, &[prefill(8), decode(8), decode(8), decode(8)], &[2, 2, 2, 2]),
            (8, &[prefill(4), prefill(4), decode(8)], &[2, 2, 4]),
            (8, &[prefill(2), decode(8)], &[2, 6]),
            (8, &[prefill(8), fixed(decode(6))], &[2, 6]),
            (8, &[prefill(8), fixed(decode(1))], &[7, 1]),
            (2, &[fixed(prefill(3)), decode(2)], &[3, 1]),
        ] {
            let mut busy: Vec<_> = demands.iter().copied().enumerate().collect();
            assert_eq!(divide(cores, &busy), expected, "{demands:?}");
            busy.reverse();
            assert!(divide(cores, &busy).iter().rev().eq(expected), "every rank must find the same: {demands:?}");
        }
    }
}
