//! Fields that OpenAI, SGLang, vLLM or llama.cpp documents as changing the reply, and that Baton does not honour.
//!
//! Ignoring one would give a wrong result silently, so each is refused by name, unless its value asks for nothing. Fields
//! that change only where, when or how fast a reply is made are not here, nor those that only tune one that is.

use baton_request::Failure;
use serde_json::Value;

use crate::fields::{Fields, unsupported};

const OFF: &[&str] = &["false", "\"\"", "[]", "{}"];
const ZERO: &[&str] = &["0"];
const ONE: &[&str] = &["1"];

/// Names, and the JSON values of them that ask for nothing.
const UNSUPPORTED: &[(&str, &[&str])] = &[
    // OpenAI.
    ("audio functions moderation suffix", OFF),
    ("function_call", &["\"none\"", "\"auto\""]),
    ("modalities", &["[]", "[\"text\"]"]),
    ("verbosity", &["\"medium\""]),
    ("web_search_options", &[]),
    // SGLang.
    ("audio_data image_data input_embeds positional_embed_overrides video_data", OFF),
    ("choice custom_logit_processor custom_params ebnf stop_regex structural_tag watermark", OFF),
    ("lora_id lora_path require_reasoning session_params task token_ids_logprob use_remaining_context", OFF),
    ("return_bytes return_cached_tokens_details return_entropy return_hidden_states return_indexer_topk", OFF),
    ("return_flat_raw_output_top_logprobs return_flat_raw_sampling_mask return_flat_raw_top_logprobs", OFF),
    ("return_input_ids_in_sglext return_meta_info return_output_ids_in_sglext return_prompt_token_ids", OFF),
    ("return_routed_experts return_sampling_mask return_spec_tokens_details", OFF),
    ("beam_width", ONE),
    ("max_thinking_tokens", &[]),
    ("priority", ZERO),
    // vLLM.
    ("allowed_token_ids bad_words chat_template guided_choice guided_grammar", OFF),
    ("logits_processors logprob_token_ids prompt_embeds prompt_logprobs repetition_detection", OFF),
    ("return_prompt_text return_token_offsets return_tokens_as_token_ids return_weight_versions", OFF),
    ("structured_outputs truncate_prompt_tokens use_beam_search vllm_xargs watermarking", OFF),
    ("guided_json", &["\"\""]),
    ("guided_regex", &[]),
    ("include_reasoning", &["true"]),
    ("length_penalty", ONE),
    ("thinking_token_budget", &["-1"]),
    // llama.cpp.
    ("generation_prompt grammar lora post_sampling_probs reasoning_control response_fields return_progress", OFF),
    ("return_tokens timings_per_token", OFF),
    ("dry_multiplier dynatemp_range mirostat n_indent n_probs xtc_probability", ZERO),
    ("n_cmpl repeat_penalty typical_p", ONE),
    ("adaptive_target reasoning_budget repeat_last_n thinking_budget_tokens", &["-1"]),
    ("t_max_predict_ms top_n_sigma", &["-1", "0"]),
    ("min_keep", &["0", "1"]),
    ("parse_tool_calls", &["true"]),
    ("reasoning_format", &["\"auto\"", "\"deepseek\""]),
    ("samplers", &[]),
];

pub(super) fn refuse(fields: &mut Fields) -> Result<(), Failure> {
    for (names, harmless) in UNSUPPORTED {
        for name in names.split(' ') {
            let Some(value) = fields.tree(name)? else { continue };
            if !harmless.iter().any(|json| is_same(&value, json)) {
                let other = harmless.last().filter(|_| *harmless != OFF).map(|json| format!(" other than {json}"));
                return Err(unsupported(name, &format!("{name}{}", other.unwrap_or_default())));
            }
        }
    }
    Ok(())
}

/// 1 and 1.0 are the same number.
fn is_same(value: &Value, json: &str) -> bool {
    let other: Value = serde_json::from_str(json).expect("the table has JSON");
    *value == other || (value.is_number() && value.as_f64() == other.as_f64())
}
