//! Refuses a model whose weights do not fit in memory, before any are read, and finds a split that does fit.

use baton_kernels::HostMemory;
use baton_models::Architecture;
use baton_program::{Program, Split};
use baton_weight_cache::WeightCache;
use bytesize::ByteSize;

use crate::limits::CPU_LIMITS;
use crate::{EngineConfig, EngineError};

/// A split is suggested only if it leaves room for the cache of a request this long, or of a whole context.
const REQUEST_TOKENS: usize = 8192;
const MOST_RANKS: usize = 1024;
/// Tensor parallelism needs the links inside one host, which has at most eight GPUs.
const TP_SIZES: [usize; 4] = [8, 4, 2, 1];

/// A worker's model, and the sizes that decide its cache.
pub(crate) struct Demand<'a> {
    architecture: &'a Architecture,
    request_tokens: usize,
    page_tokens: usize,
}

impl<'a> Demand<'a> {
    pub fn new(architecture: &'a Architecture, context_length: usize, page_tokens: usize) -> Self {
        Self { architecture, request_tokens: context_length.min(REQUEST_TOKENS), page_tokens }
    }

    /// For a check of a host's memory, in which the cache's sizes affect only the advice.
    pub fn of_weights(architecture: &'a Architecture) -> Self {
        Self::new(architecture, architecture.config().context_length, CPU_LIMITS.page_tokens)
    }

    /// The weights of all this host's ranks, in every worker that has a copy, must fit in `memory` bytes. Workers of
    /// one layout share a copy if `cache` can hold it.
    pub fn check_host(
        &self,
        config: &EngineConfig,
        memory: usize,
        cache: Option<&WeightCache>,
    ) -> Result<(), EngineError> {
        let (ranks, mut one_copy) = (&config.ranks, 0);
        for rank in ranks.first_rank()..ranks.first_rank() + ranks.local_ranks() {
            one_copy += self.architecture.program_with(ranks.split(rank), config.parallelism(false))?.weight_bytes();
        }
        let is_shared = cache.is_some_and(|cache| (one_copy * config.layouts) as u64 <= cache.limit);
        self.check_copies(one_copy, if is_shared { config.layouts } else { config.copies }, memory)
    }

    fn check_copies(&self, one_copy: usize, count: usize, memory: usize) -> Result<(), EngineError> {
        if one_copy * count <= memory {
            return Ok(());
        }
        let copies = if count > 1 { format!(" for {count} workers") } else { String::new() };
        // Between hosts, pipeline stages exchange far less than the ranks of one stage do.
        let advice = match self.smallest_split(memory, TP_SIZES.into_iter().rev()) {
            Some(Split::WHOLE) => "One worker with one rank would fit: `baton up --prefill 0`".into(),
            Some(split) => {
                format!("On hosts like this one, it would fit with {} --nnodes {}", flags(split), split.ranks())
            }
            None => "No split would fit on hosts like this one".into(),
        };
        let (needed, memory) = (size(one_copy * count), size(memory));
        Err(EngineError::TooLarge(format!(
            "its weights need {needed}{copies} on this host, which allows {memory}. {advice}"
        )))
    }

    /// The weights of `program` must fit in `room` bytes. With the GPU to itself, a rank would have `room_alone`.
    pub fn check_gpu(&self, program: &Program, room: usize, room_alone: usize) -> Result<(), EngineError> {
        if program.weight_bytes() <= room {
            return Ok(());
        }
        let advice = match self.smallest_split(room_alone, TP_SIZES.into_iter()) {
            Some(Split::WHOLE) => "It would fit with the GPU to itself, as under `baton up --prefill 0`".into(),
            Some(split) => format!("On {} GPUs like this one, it would fit with {}", split.ranks(), flags(split)),
            None => "No split would fit on GPUs like this one".into(),
        };
        let (needed, room) = (size(program.weight_bytes()), size(room));
        Err(EngineError::TooLarge(format!(
            "this rank's weights need {needed} on its GPU, where the free memory and --mem-fraction-static allow {room}. {advice}"
        )))
    }

    /// The split with the fewest ranks that gives none more than `room` bytes. Among those, it has the first of `tp_sizes`.
    fn smallest_split(&self, room: usize, tp_sizes: impl Iterator<Item = usize> + Clone) -> Option<Split> {
        let fewest = self.architecture.whole().weight_bytes().div_ceil(room.max(1));
        let splits_of = |ranks: usize| {
            let divisors = tp_sizes.clone().filter(move |&tp| ranks.is_multiple_of(tp));
            divisors.map(move |tp| Split { tp, pp: ranks / tp, rank: 0 })
        };
        let fits = |split: Split| {
            self.architecture.program(split).is_ok_and(|program| {
                program.weight_bytes() + program.cache_bytes(self.request_tokens, self.page_tokens).total() <= room
            })
        };
        (fewest..=MOST_RANKS)
            .flat_map(splits_of)
            .find(|&split| (0..split.ranks()).all(|rank| fits(Split { rank, ..split })))
    }
}

fn flags(split: Split) -> String {
    format!("--tp-size {} --pp-size {}", split.tp, split.pp)
}

fn size(bytes: usize) -> ByteSize {
    ByteSize(bytes as u64)
}

/// Whether one worker with one rank has room for its weights in `memory` bytes of a host.
pub fn check_lone_worker(architecture: &Architecture, memory: usize) -> Result<(), EngineError> {
    Demand::of_weights(architecture).check_copies(architecture.whole().weight_bytes(), 1, memory)
}

pub(crate) fn host_memory_bytes() -> Option<usize> {
    HostMemory::read().map(HostMemory::limit)
}

#[cfg(test)]
mod tests {
    use baton_checkpoint::Object;

    use super::*;

    const GIB: usize = 1 << 30;

    #[test]
    fn the_advice_is_the_smallest_split_that_also_holds_a_request() {
        // Llama 3.1 70B, whose weights are 131.4 GiB. A request of 8,192 tokens takes 2.5 GiB.
        let config = r#"{"model_type": "llama", "hidden_size": 8192, "intermediate_size": 28672, "vocab_size": 128256,
                         "num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8}"#;
        let architecture = Architecture::read(Object::parse("config.json".as_ref(), config).unwrap()).unwrap();
        let demand = Demand::new(&architecture, 131_072, 16);
        assert!(demand.check_gpu(architecture.whole(), 132 * GIB, 132 * GIB).is_ok());
        for (room_alone, advice) in [
            (140 * GIB, "with the GPU to itself"),
            (132 * GIB, "On 2 GPUs like this one, it would fit with --tp-size 2 --pp-size 1"),
            (66 * GIB, "On 3 GPUs like this one, it would fit with --tp-size 1 --pp-size 3"),
            (9 * GIB, "On 16 GPUs like this one, it would fit with --tp-size 8 --pp-size 2"),
            (GIB / 8, "No split"),
        ] {
            let said = demand.check_gpu(architecture.whole(), GIB / 8, room_alone).unwrap_err().to_string();
            assert!(said.contains("need 131.4 GiB") && said.contains(advice), "{said}");
        }
    }
}
