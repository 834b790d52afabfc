//! The sizes that a config implies, against those that the models' makers publish.

use serde_json::{Value, json};

use crate::{architecture, config_in, tiny_models, with};

/// The keys that every family has: layers, hidden size, intermediate size, heads, KV heads and vocabulary.
fn config(model_type: &str, [layers, hidden, intermediate, heads, kv_heads, vocab]: [usize; 6], own: Value) -> Value {
    let shared = json!({
        "model_type": model_type, "num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": intermediate,
        "num_attention_heads": heads, "num_key_value_heads": kv_heads, "vocab_size": vocab,
    });
    with(shared, own)
}

/// Asserts that the model has `billions` of parameters, to as many digits as that has, and `kv_bytes` for each token.
#[track_caller]
fn assert_sizes(config: Value, billions: &str, kv_bytes: usize) {
    let architecture = architecture(&config).unwrap();
    let (program, decimals) = (architecture.whole(), billions.split_once('.').map_or(0, |(_, rest)| rest.len()));
    assert_eq!(format!("{:.decimals$}", program.parameters() as f64 / 1e9), billions);
    // Trailers add a little.
    let per_token = program.cache_bytes(16, 16).growing / 16;
    assert!((kv_bytes..kv_bytes * 102 / 100).contains(&per_token), "{per_token} bytes for each token");
}

#[test]
fn dense_models_have_their_published_sizes() {
    assert_sizes(config("llama", [32, 4096, 14336, 32, 8, 128_256], json!({})), "8.03", 32 * 8 * 128 * 4);
    assert_sizes(config("llama", [80, 8192, 28672, 64, 8, 128_256], json!({})), "70.6", 80 * 8 * 128 * 4);
    assert_sizes(
        config("qwen3", [64, 5120, 25600, 64, 8, 151_936], json!({"head_dim": 128})),
        "32.8",
        64 * 8 * 128 * 4,
    );
}

#[test]
fn mixtures_of_experts_have_their_published_sizes() {
    let mixtral = json!({"num_local_experts": 8, "num_experts_per_tok": 2});
    assert_sizes(config("mixtral", [32, 4096, 14336, 32, 8, 32_000], mixtral), "46.7", 32 * 8 * 128 * 4);
    let qwen =
        |width| json!({"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": width});
    assert_sizes(config("qwen3_moe", [48, 2048, 6144, 32, 4, 151_936], qwen(768)), "30.5", 48 * 4 * 128 * 4);
    assert_sizes(config("qwen3_moe", [94, 4096, 12288, 64, 4, 151_936], qwen(1536)), "235", 94 * 4 * 128 * 4);
    let granite = json!({"num_local_experts": 32, "num_experts_per_tok": 8, "tie_word_embeddings": true});
    assert_sizes(config("granitemoe", [24, 1024, 512, 16, 8, 49_155], granite), "1.33", 24 * 8 * 64 * 4);
}

/// A full-size model. Most are the defaults of their config in transformers, so the config needs few keys.
struct FullSize {
    config: Value,
    /// The size that its makers publish. Some round it down, or include a vision tower.
    billions: f64,
    /// The text model's parameters, as transformers 5.27 counts them on the meta device.
    parameters: usize,
    /// In the layers that keep every token.
    token_bytes: usize,
    /// In windows, and in f32 recurrent states.
    request_bytes: usize,
}

impl FullSize {
    #[track_caller]
    fn check(self) {
        let architecture = architecture(&self.config).unwrap();
        let program = architecture.whole();
        assert_eq!(program.parameters(), self.parameters);
        assert!((self.parameters as f64 / 1e9 / self.billions - 1.0).abs() < 0.03);
        // Trailers add a little, and so does a recurrent layer's convolution history.
        let cache = program.cache_bytes(1 << 16, 16);
        let (token_bytes, request_bytes) = (cache.growing >> 16, cache.bounded);
        assert!((self.token_bytes..=self.token_bytes * 102 / 100).contains(&token_bytes), "{token_bytes} a token");
        assert!(
            (self.request_bytes..=self.request_bytes * 110 / 100).contains(&request_bytes),
            "{request_bytes} a request"
        );
    }
}

#[test]
fn deepseek_v3_has_its_published_size() {
    let (config, token_bytes) = (json!({"model_type": "deepseek_v3"}), 61 * (512 + 64) * 2);
    FullSize { config, billions: 671.0, parameters: 671_026_419_200, token_bytes, request_bytes: 0 }.check();
}

#[test]
fn deepseek_v32_has_its_published_size() {
    let (config, token_bytes) = (json!({"model_type": "deepseek_v32"}), 61 * (512 + 64 + 128) * 2);
    FullSize { config, billions: 671.0, parameters: 671_877_944_064, token_bytes, request_bytes: 0 }.check();
}

#[test]
fn glm_5_has_its_published_size() {
    let (config, token_bytes) = (json!({"model_type": "glm_moe_dsa"}), 78 * (512 + 64 + 128) * 2);
    FullSize { config, billions: 744.0, parameters: 743_911_218_432, token_bytes, request_bytes: 0 }.check();
}

#[test]
fn glm_4_5_air_has_its_published_size() {
    let config = json!({"model_type": "glm4_moe", "head_dim": 128, "attention_bias": true});
    let token_bytes = 46 * 8 * 128 * 4;
    FullSize { config, billions: 106.0, parameters: 106_852_251_264, token_bytes, request_bytes: 0 }.check();
}

#[test]
fn gpt_oss_120b_has_its_published_size() {
    let (config, token_bytes) = (json!({"model_type": "gpt_oss"}), 18 * 8 * 64 * 4);
    let request_bytes = 128 * token_bytes;
    FullSize { config, billions: 117.0, parameters: 116_829_156_672, token_bytes, request_bytes }.check();
}

#[test]
fn gemma_4_31b_has_its_published_size() {
    let text = json!({
        "num_hidden_layers": 60, "hidden_size": 5376, "intermediate_size": 21504, "num_attention_heads": 32,
        "num_key_value_heads": 16, "num_global_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512,
        "attention_k_eq_v": true, "hidden_size_per_layer_input": 0, "sliding_window": 1024,
    });
    let config = json!({"model_type": "gemma4", "text_config": text});
    let (token_bytes, request_bytes) = (10 * 4 * 512 * 4, 1024 * 50 * 16 * 256 * 4);
    FullSize { config, billions: 31.0, parameters: 30_697_345_340, token_bytes, request_bytes }.check();
}

#[test]
fn qwen3_next_80b_has_its_published_size() {
    let config = json!({"model_type": "qwen3_next"});
    let (token_bytes, request_bytes) = (12 * 2 * 256 * 4, 36 * 32 * 128 * 128 * 4);
    FullSize { config, billions: 80.0, parameters: 79_674_391_296, token_bytes, request_bytes }.check();
}

#[test]
fn qwen3_5_9b_has_its_published_size() {
    let config = json!({"model_type": "qwen3_5", "text_config": {}});
    let (token_bytes, request_bytes) = (8 * 4 * 256 * 4, 24 * 32 * 128 * 128 * 4);
    FullSize { config, billions: 9.0, parameters: 8_953_803_264, token_bytes, request_bytes }.check();
}

#[test]
fn qwen3_5_35b_has_its_published_size() {
    let config = json!({"model_type": "qwen3_5_moe", "text_config": {}});
    let (token_bytes, request_bytes) = (10 * 2 * 256 * 4, 30 * 32 * 128 * 128 * 4);
    FullSize { config, billions: 35.0, parameters: 34_660_610_688, token_bytes, request_bytes }.check();
}

#[test]
fn kimi_linear_48b_has_its_published_size() {
    let config = json!({"model_type": "kimi_linear"});
    let (token_bytes, request_bytes) = (6 * (512 + 64) * 2, 21 * 32 * 128 * 128 * 4);
    FullSize { config, billions: 48.0, parameters: 49_133_081_120, token_bytes, request_bytes }.check();
}

#[test]
fn glm_5_3_flash_has_its_published_size() {
    let config = json!({"model_type": "glm5_next", "text_config": {}});
    let (token_bytes, request_bytes) = (11 * (512 + 2 * 128) * 2, 34 * 64 * 128 * 128 * 4);
    FullSize { config, billions: 320.0, parameters: 313_326_828_862, token_bytes, request_bytes }.check();
}

/// A kind of weight that `weight_bytes` did not know of would let a model that is too large begin to load.
#[test]
fn every_familys_weights_take_about_two_bytes_for_each_parameter() {
    for folder in tiny_models() {
        let architecture = architecture(&config_in(&folder)).unwrap();
        let ratio = architecture.whole().weight_bytes() as f64 / architecture.whole().parameters() as f64;
        assert!((2.0..2.4).contains(&ratio), "{folder:?} has {ratio} bytes for each parameter");
    }
}
