//! Checkpoints with the configs, tensors and shards of published ones. `fixtures/published/` says where those are from.

use baton_checkpoint::CheckpointError;
use baton_fixtures::{Published, published};
use baton_models::Model;
use baton_program::Split;
use safetensors::Dtype;
use serde_json::json;

use crate::{architecture, assert_refused};

fn open(listing: &Published) -> Result<Model, CheckpointError> {
    let folder = tempfile::tempdir().unwrap();
    listing.write(folder.path()).unwrap();
    Model::open(folder.path())
}

/// Each test opens a checkpoint, which fails if a tensor is missing, misshapen or left over. It then checks the programs
/// of a lone rank and of the last of 8 by 2.
macro_rules! opens {
    ($($test:ident: $name:literal,)*) => {$(
        #[test]
        fn $test() {
            let model = open(&published($name).in_16_bits()).unwrap();
            model.architecture().whole().check().unwrap();
            model.architecture().program(Split { rank: 15, tp: 8, pp: 2 }).unwrap().check().unwrap();
        }
    )*};
}

opens! {
    deepseek_v3: "DeepSeek-V3",
    deepseek_v3_2: "DeepSeek-V3.2",
    gemma_4_26b: "gemma-4-26B-A4B",
    gemma_4_31b: "gemma-4-31B",
    gemma_4_e2b: "gemma-4-E2B",
    glm_4_5: "GLM-4.5",
    glm_5_2: "GLM-5.2",
    glm_5_3_flash: "GLM-5.3-Flash",
    gpt_oss: "gpt-oss-20b-bf16",
    kimi_k2: "Kimi-K2-Instruct",
    kimi_linear: "Kimi-Linear-48B-A3B",
    mixtral: "Mixtral-8x7B",
    qwen3_moe: "Qwen3-30B-A3B",
    qwen3_next: "Qwen3-Next-80B-A3B",
    qwen3_5_moe: "Qwen3.5-35B-A3B",
    qwen3_6: "Qwen3.6-27B",
}

#[test]
fn every_published_mtp_layer_opens() {
    let with = "DeepSeek-V3 DeepSeek-V3.2 GLM-4.5 GLM-5.2 GLM-5.3-Flash Qwen3-Next-80B-A3B Qwen3.5-35B-A3B Qwen3.6-27B";
    for name in with.split(' ') {
        let mtp = open(&published(name).in_16_bits()).unwrap().mtp().unwrap();
        mtp.unwrap_or_else(|| panic!("{name} has none")).program.check().unwrap();
    }
    for name in ["Kimi-K2-Instruct", "Mixtral-8x7B"] {
        assert!(open(&published(name).in_16_bits()).unwrap().mtp().unwrap().is_none(), "{name}");
    }
}

#[test]
fn kimi_linears_context_is_its_model_max_length() {
    let mut config = published("Kimi-Linear-48B-A3B").config;
    config["model_max_length"] = json!(4096);
    assert_eq!(architecture(&config).unwrap().config().context_length, 4096);
}

#[test]
fn checkpoints_that_are_published_in_fp8_open_as_they_are() {
    for name in ["DeepSeek-V3.2", "Kimi-K2-Instruct"] {
        let model = open(&published(name)).unwrap();
        let program = model.architecture().whole();
        assert!(program.weight_bytes() < program.parameters() * 11 / 10, "{name}");
    }
}

#[test]
fn embeddings_are_tied_as_the_top_of_a_config_says_if_its_text_model_does_not() {
    let mut config = published("Qwen3.5-35B-A3B").config;
    config["tie_word_embeddings"] = json!(true);
    assert!(architecture(&config).unwrap().config().tied_embeddings);
}

#[test]
fn fused_experts_in_a_layer_for_multi_token_prediction_say_nothing_of_the_others() {
    let mut listing = published("Qwen3-30B-A3B");
    listing.tensors.insert("mtp.layers.0.mlp.experts.gate_up_proj".into(), (Dtype::BF16, vec![128, 1536, 2048]));
    assert!(!open(&listing).unwrap().config().has_fused_experts);
}

#[test]
fn a_known_architecture_under_another_model_type_is_refused_by_that_type() {
    let mut config = published("Kimi-K2-Instruct").in_16_bits().config;
    config["model_type"] = json!("kimi_k9");
    assert_refused(architecture(&config), "the model type \"kimi_k9\" for DeepseekV3ForCausalLM");
    assert_refused(architecture(&config), "supported: deepseek_v3, kimi_k2");
}

#[test]
fn a_glm_5_3_flash_without_its_streams_or_its_pooling_is_refused_by_name() {
    for key in ["mhc", "index_kpool_compress"] {
        let mut config = published("GLM-5.3-Flash").config;
        config["text_config"][key] = json!(false);
        assert_refused(architecture(&config), &format!("{key}: false"));
    }
}
