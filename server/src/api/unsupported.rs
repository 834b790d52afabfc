//! Fields that OpenAI, SGLang, vLLM or llama.cpp documents as changing the reply, and that Baton does not honour.
//!
//! Ignoring one would silently give a wrong result, so each is refused by name unless its value is a no-op. Fields that
//! change only where, when or how fast a reply is made are not listed. Nor are those that only tune a listed one.

use baton_request::Failure;
use serde_json::Value;

use crate::fields::{Fields, unsupported};

/// Fields that are a no-op when they are false or empty.
const SWITCHES: &[&str] = &[
    // OpenAI.
    "functions moderation suffix",
    // SGLang.
    "input_embeds positional_embed_overrides",
    "choice custom_logit_processor custom_params ebnf stop_regex structural_tag watermark",
    "lora_id require_reasoning session_params task token_ids_logprob use_remaining_context",
    "return_bytes return_cached_tokens_details return_entropy return_hidden_states return_indexer_topk",
    "return_flat_raw_output_top_logprobs return_flat_raw_sampling_mask return_flat_raw_top_logprobs",
    "return_input_ids_in_sglext return_meta_info return_output_ids_in_sglext return_prompt_token_ids",
    "return_sampling_mask return_spec_tokens_details",
    // vLLM.
    "allowed_token_ids bad_words chat_template guided_choice guided_grammar",
    "logits_processors logprob_token_ids prompt_embeds prompt_logprobs repetition_detection",
    "return_prompt_text return_token_offsets return_tokens_as_token_ids return_weight_versions",
    "structured_outputs truncate_prompt_tokens use_beam_search vllm_xargs watermarking",
    // llama.cpp.
    "generation_prompt grammar lora post_sampling_probs reasoning_control response_fields return_progress",
    "return_tokens timings_per_token",
];

/// The other fields, each with the JSON values that are a no-op.
const SETTINGS: &[(&str, &[&str])] = &[
    // OpenAI.
    ("function_call", &["\"none\"", "\"auto\""]),
    ("modalities", &["[]", "[\"text\"]"]),
    ("verbosity", &["\"medium\""]),
    ("web_search_options", &[]),
    // SGLang.
    ("beam_width", &["1"]),
    ("max_thinking_tokens", &[]),
    // vLLM.
    ("guided_json", &["\"\""]),
    ("guided_regex", &[]),
    ("include_reasoning", &["true"]),
    ("length_penalty", &["1"]),
    ("thinking_token_budget", &["-1"]),
    // llama.cpp.
    ("dry_multiplier dynatemp_range mirostat n_indent n_probs xtc_probability", &["0"]),
    ("n_cmpl repeat_penalty typical_p", &["1"]),
    ("adaptive_target reasoning_budget thinking_budget_tokens", &["-1"]),
    ("t_max_predict_ms top_n_sigma", &["-1", "0"]),
    ("min_keep", &["0", "1"]),
    ("parse_tool_calls", &["true"]),
    ("reasoning_format", &["\"auto\"", "\"deepseek\""]),
    ("samplers", &[]),
];

pub(super) fn refuse(fields: &mut Fields) -> Result<(), Failure> {
    super::media::refuse(fields)?;
    SWITCHES.iter().flat_map(|names| names.split(' ')).try_for_each(|name| fields.refuse(&[name]))?;
    refuse_settings(fields, SETTINGS)
}

/// Refuses each of these fields unless it has one of the JSON values beside it.
pub(super) fn refuse_settings(fields: &mut Fields, settings: &[(&str, &[&str])]) -> Result<(), Failure> {
    for (names, harmless) in settings {
        for name in names.split(' ') {
            let Some(value) = fields.tree(name)? else { continue };
            if !harmless.iter().any(|json| is_same(&value, json)) {
                // An empty string is how some clients leave a field out, and is no advice.
                let other = harmless.last().filter(|json| **json != "\"\"").map(|json| format!(" other than {json}"));
                return Err(unsupported(name, &format!("{name}{}", other.unwrap_or_default())));
            }
        }
    }
    Ok(())
}

/// Refuses any of `names`, which would be honoured elsewhere, with `advice` after its name.
pub(super) fn refuse_misplaced(fields: &Fields, names: &str, advice: &str) -> Result<(), Failure> {
    match names.split(' ').find(|name| fields.peek(name).is_some()) {
        Some(name) => Err(Failure::invalid(name, format!("{name} {advice}"))),
        None => Ok(()),
    }
}

/// 1 and 1.0 are the same number.
fn is_same(value: &Value, json: &str) -> bool {
    let other: Value = serde_json::from_str(json).expect("the table has JSON");
    *value == other || (value.is_number() && value.as_f64() == other.as_f64())
}
