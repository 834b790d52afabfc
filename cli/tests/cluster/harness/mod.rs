//! Starts Baton's processes and talks to them.

mod api;
mod process;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

pub use api::Api;
pub use baton_fixtures::fixture;
pub use process::{Process, baton, server};
use serde_json::{Value, json};

/// Far longer than anything takes; it only turns a hang into a failure.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(120);

/// The path of `baton`. This variable and `BATON_TEST_FIXTURES` let these tests run on another machine, as
/// `ci/gpu-check` has them do.
pub fn program() -> PathBuf {
    std::env::var_os("BATON_TEST_PROGRAM").map_or(env!("CARGO_BIN_EXE_baton").into(), PathBuf::from)
}

/// `baton` with no arguments yet. Its packed weights stay out of the user's cache folder.
pub fn bare_command() -> Command {
    let mut command = Command::new(program());
    command.env("BATON_WEIGHT_CACHE_DIR", concat!(env!("CARGO_TARGET_TMPDIR"), "/weights"));
    command.env("BATON_WEIGHT_CACHE_SIZE", "2GiB");
    command
}

pub fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

/// A copy of the tiny model, for a test to alter.
pub fn tiny_copy() -> tempfile::TempDir {
    copy_of("tiny-llama3")
}

/// The same, of any tiny checkpoint.
pub fn copy_of(name: &str) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    for entry in std::fs::read_dir(fixture(name)).unwrap().map(Result::unwrap) {
        std::fs::write(folder.path().join(entry.file_name()), std::fs::read(entry.path()).unwrap()).unwrap();
    }
    folder
}

/// The tiny model with one bit of its weights changed.
pub fn tiny_altered() -> tempfile::TempDir {
    let altered = tiny_copy();
    let path = altered.path().join("model.safetensors");
    let mut weights = std::fs::read(&path).unwrap();
    let middle = weights.len() / 4 * 2;
    weights[middle] ^= 1;
    std::fs::write(&path, weights).unwrap();
    altered
}

/// `len` tokens of the tiny model's vocabulary. Prompts of one seed start alike; those of two seeds do not.
pub fn prompt(seed: u32, len: usize) -> Vec<u32> {
    let mut state = seed.wrapping_mul(2_654_435_761).wrapping_add(1);
    let next = || {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        3 + (state >> 16) % 317
    };
    std::iter::repeat_with(next).take(len).collect()
}

/// A seeded `/generate` body that asks for logprobs, because a damaged page may not change a token.
pub fn sampled(prompt: &[u32], new_tokens: usize) -> Value {
    json!({
        "input_ids": prompt,
        "sampling_params": {"max_new_tokens": new_tokens, "temperature": 0.8, "sampling_seed": 7, "ignore_eos": true},
        "return_logprob": true,
        "top_logprobs_num": 2,
    })
}

/// `body` with `changes` laid over it, object by object.
pub fn with(mut body: Value, changes: Value) -> Value {
    let Value::Object(changes) = changes else { return changes };
    for (key, change) in changes {
        body[&key] = with(body[&key].take(), change);
    }
    body
}

/// All of a `/generate` reply that must not depend on how it was computed.
pub fn bits(reply: &Value) -> Value {
    assert!(reply["meta_info"]["output_token_logprobs"].is_array(), "a reply without logprobs proves little: {reply}");
    let fields = ["output_token_logprobs", "output_top_logprobs", "input_token_logprobs", "input_top_logprobs"];
    json!([reply["output_ids"], reply["text"], fields.map(|field| &reply["meta_info"][field])])
}

/// The process of a worker or a rank in a status.
pub fn pid(status: &Value) -> u32 {
    status["pid"].as_u64().unwrap() as u32
}

pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let start = Instant::now();
    while !holds().await {
        assert!(start.elapsed() < TEST_TIMEOUT, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}
