//! Configs and checkpoints as users have them, and the programs and fingerprints that the families make of them.

mod checkpoints;
mod config;
mod families;
mod gemma4;
mod gguf;
mod latent;
mod lora;
mod programs;
mod published;
mod quantized;
mod replacements;
mod sizes;

use std::path::{Path, PathBuf};

use baton_checkpoint::{CheckpointError, Object};
use baton_fixtures::{committed, fixture};
use baton_models::Architecture;
use serde_json::Value;

/// Asserts that `result` failed with a message that holds `expected`.
#[track_caller]
fn assert_refused<T>(result: Result<T, CheckpointError>, expected: &str) {
    let Err(error) = result else { panic!("accepted, but expected an error with {expected:?}") };
    assert!(error.to_string().contains(expected), "{expected:?} is not in: {error}");
}

/// The folder of each tiny checkpoint whose family is supported. The tests that loop over these cover a new family.
fn tiny_models() -> Vec<PathBuf> {
    let is_supported = |name: &String| architecture(&config_in(&committed(name))).is_ok();
    let models =
        Vec::from_iter(baton_fixtures::checkpoints().into_iter().filter(is_supported).map(|name| fixture(&name)));
    assert!(models.len() >= 8);
    models
}

fn config_in(folder: &Path) -> Value {
    serde_json::from_slice(&std::fs::read(folder.join("config.json")).unwrap()).unwrap()
}

/// `config` with the keys of `extra`.
fn with(mut config: Value, extra: Value) -> Value {
    config.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
    config
}

fn architecture(config: &Value) -> Result<Architecture, CheckpointError> {
    Architecture::read(Object::parse(Path::new("config.json"), &config.to_string())?)
}
