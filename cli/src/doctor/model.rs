//! What a model needs, from its config alone.

use baton_models::Architecture;

use super::{Fact, Machine, size};
use crate::units;

/// The default on every device.
const PAGE_TOKENS: usize = 16;
const PROMPT_TOKENS: [usize; 3] = [1 << 10, 1 << 13, 1 << 17];

pub fn facts(architecture: &Architecture) -> Vec<Fact> {
    let (program, context) = (architecture.whole(), architecture.config().context_length);
    let bytes = |count: usize| size(count as u64);
    let parameters = units::count(program.parameters() as f64).replace('G', "B");
    let per_token = program.cache_bytes(PAGE_TOKENS, PAGE_TOKENS).growing / PAGE_TOKENS;
    let longest = program.cache_bytes(context, PAGE_TOKENS);
    let mut cache = vec![format!("{} for each token", bytes(per_token))];
    if longest.bounded > 0 {
        cache.push(format!("up to {} more for each request, in windows and recurrent state", bytes(longest.bounded)));
    }
    let handoff = |tokens| format!("{} for {tokens} tokens", bytes(program.cache_bytes(tokens, PAGE_TOKENS).total()));
    let prompts = PROMPT_TOKENS.into_iter().filter(|&tokens| tokens < context).chain([context]);
    vec![
        ("Weights", vec![format!("{} in each worker, for {parameters} parameters", bytes(program.weight_bytes()))]),
        ("KV cache", cache),
        ("Hand-off", prompts.map(handoff).collect()),
    ]
}

/// What to do if the machine has no GPU, and less memory than the weights alone need.
pub fn shortage(architecture: &Architecture, machine: &Machine) -> Option<String> {
    let memory = machine.memory.filter(|_| machine.gpus.is_err())?;
    let refusal = baton_worker::check_lone_worker(architecture, memory.limit()).err()?;
    Some(format!("A worker would not start, because {refusal}."))
}
