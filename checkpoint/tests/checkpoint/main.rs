//! Checkpoints as users have them: in folders, and on a hub.

mod card;
mod folder;
mod gguf_hub;
mod gguf_tokenizer;
mod hub;
mod mock_hub;
mod tiktoken;
mod weights;

/// Asserts that `result` failed with a message that holds `expected`.
#[track_caller]
fn assert_refused<T>(result: Result<T, baton_checkpoint::CheckpointError>, expected: &str) {
    let Err(error) = result else { panic!("accepted, but expected an error with {expected:?}") };
    assert!(error.to_string().contains(expected), "{expected:?} is not in: {error}");
}
