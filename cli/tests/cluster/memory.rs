//! What `baton doctor` says that a model needs, and the refusal of one that does not fit.

use std::io::Write;
use std::path::Path;

use baton_checkpoint::read_config;
use baton_models::Architecture;
use serde_json::{Map, json};

use crate::gpu::gpu;
use crate::harness::{Process, baton, copy_of, fixture, prompt, read_json, sampled, tiny_copy, with};

fn architecture(model: &Path) -> Architecture {
    Architecture::read(read_config(model).unwrap()).unwrap()
}

/// A Llama with 1,000 layers of the 405B model's shape. Its 5.8 TiB of weights are a hole in a sparse file.
fn huge_checkpoint() -> tempfile::TempDir {
    let folder = tiny_copy();
    let shape = json!({"num_hidden_layers": 1000, "hidden_size": 16384, "intermediate_size": 53248,
                       "num_attention_heads": 128, "num_key_value_heads": 8, "head_dim": 128});
    let config = folder.path().join("config.json");
    std::fs::write(&config, with(read_json(&config), shape).to_string()).unwrap();
    let (mut header, mut end) = (Map::new(), 0);
    for (name, shape) in architecture(folder.path()).whole().tensors() {
        let offsets = [end, end + 2 * shape.iter().product::<usize>()];
        header.insert(name.into(), json!({"dtype": "BF16", "shape": shape, "data_offsets": offsets}));
        end = offsets[1];
    }
    let header = json!(header).to_string();
    let mut file = std::fs::File::create(folder.path().join("model.safetensors")).unwrap();
    file.write_all(&[&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat()).unwrap();
    file.set_len((8 + header.len() + end) as u64).unwrap();
    folder
}

#[cfg(target_os = "linux")]
#[test]
fn a_model_that_is_larger_than_the_hosts_memory_is_refused_before_it_is_read() {
    let model = huge_checkpoint();
    for (command, needed) in [
        ("decode", "need 5.8 TiB on this host"),
        ("up", "need 11.6 TiB for 2 workers on this host"),
        ("up --weight-cache-size 20TiB", "need 5.8 TiB on this host"),
        ("up --weight-cache-size 20TiB --prefill-args '--pp-size 2'", "need 11.6 TiB for 2 workers on this host"),
    ] {
        let said = Process::refusal(&format!("{command} --port 0 --device cpu"), model.path());
        assert!(said.contains(needed) && said.contains("hosts like this one"), "{said}");
    }
}

/// The hub's cache has only the config. Offline, a worker that went on to the weights would fail for lack of them.
#[cfg(target_os = "linux")]
#[test]
fn a_model_that_is_too_large_is_refused_before_it_is_downloaded() {
    let (cache, commit) = (tempfile::tempdir().unwrap(), "0".repeat(40));
    let snapshot = cache.path().join("models--owner--huge/snapshots").join(&commit);
    std::fs::create_dir_all(&snapshot).unwrap();
    std::fs::copy(huge_checkpoint().path().join("config.json"), snapshot.join("config.json")).unwrap();
    for (arguments, needed) in [("decode", "need 5.8 TiB on"), ("up --quantization int4", "need 3.3 TiB for 2 workers")]
    {
        let mut command = baton(&format!("{arguments} --port 0 --device cpu --model-path owner/huge@{commit}"));
        command.env("HF_HUB_CACHE", cache.path()).env("HF_HUB_OFFLINE", "1").env("HF_ENDPOINT", "http://127.0.0.1:0");
        let said = String::from_utf8(command.output().unwrap().stderr).unwrap();
        assert!(said.contains(needed), "{said}");
    }
}

#[test]
fn doctor_counts_the_formats_that_a_checkpoint_on_disk_has() {
    // Its config does not say that its groups are in activation order, so only its tensors show that they are widened.
    let model = copy_of("quantized/gptq-act-order");
    let config = model.path().join("config.json");
    let plain = with(read_json(&config), json!({"quantization_config": {"desc_act": false}}));
    std::fs::write(&config, plain.to_string()).unwrap();
    let weights = |model: &Path| {
        let report = String::from_utf8(baton("doctor --model-path").arg(model).output().unwrap().stdout).unwrap();
        report.lines().find(|line| line.starts_with("Weights")).unwrap().to_owned()
    };
    let floats = weights(&fixture("tiny-qwen3"));
    assert_eq!(weights(model.path()), floats);
    std::fs::remove_file(model.path().join("model.safetensors")).unwrap();
    assert_ne!(weights(model.path()), floats);
}

/// `ci/gpu-check` finds the tests that need a GPU by this module's name.
mod gpu {
    use super::*;

    #[tokio::test]
    async fn a_model_that_is_larger_than_its_share_of_a_gpu_is_refused_before_it_is_read() {
        let Some(_) = gpu("a model that is too large for the GPU") else { return };
        let said = Process::refusal("decode --port 0 --device cuda", huge_checkpoint().path());
        assert!(said.contains("need 5.8 TiB on its GPU") && said.contains("GPUs like this one"), "{said}");
    }
}

#[test]
fn doctor_needs_only_a_config() {
    let folder = tempfile::tempdir().unwrap();
    let gemma = json!({
        "model_type": "gemma3_text", "hidden_size": 5376, "intermediate_size": 21504, "num_hidden_layers": 62,
        "num_attention_heads": 32, "num_key_value_heads": 16, "head_dim": 128, "vocab_size": 262_208,
        "sliding_window": 1024, "max_position_embeddings": 131_072,
    });
    std::fs::write(folder.path().join("config.json"), gemma.to_string()).unwrap();
    let output = baton("doctor --model-path").arg(folder.path()).output().unwrap();
    let report = String::from_utf8(output.stdout).unwrap();
    // Gemma 3 27B has 10 full layers and 52 windowed ones. A tile has 16 tokens of one head in 8,256 bytes.
    for line in [
        "Weights        50.3 GiB in each worker, for 27.0B parameters\n",
        "KV cache       80.6 KiB for each token\n",
        " up to 419.2 MiB more for each request",
        "Hand-off       499.9 MiB for 1024 tokens\n",
        " 10.5 GiB for 131072 tokens\n",
    ] {
        assert!(report.contains(line), "{line:?} is not in:\n{report}{}", String::from_utf8_lossy(&output.stderr));
    }
}

#[tokio::test]
async fn a_handoff_moves_the_bytes_that_the_config_implies_under_any_split() {
    for name in ["tiny-llama3", "tiny-gemma3", "tiny-mistral-swa", "tiny-deepseek_v32", "tiny-qwen3_5"] {
        let model = fixture(name);
        let cluster = Process::serving("up", &model, "--prefill-args '--tp-size 2'").await;
        cluster.generate(&sampled(&prompt(1, 161), 1)).await;
        let moved = cluster.metric("decode", "baton_handoff_bytes_total").await;
        assert_eq!(moved as usize, architecture(&model).whole().cache_bytes(160, 16).total(), "{name}");
    }
}
