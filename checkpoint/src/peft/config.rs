//! `adapter_config.json`: the rank and the scale of each module, and a refusal for each option that is not applied.

use baton_program::MAX_LORA_RANK;
use fancy_regex::Regex;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::error::Result;
use crate::json::Object;

/// Options that are read below.
const APPLIED: [&str; 5] = ["r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"];

/// Options that change nothing at inference, or nothing that the tensors do not show.
const WITHOUT_EFFECT: [&str; 20] = [
    "auto_mapping",
    "base_model_name_or_path",
    "inference_mode",
    "peft_version",
    "revision",
    "runtime_config",
    // These choose the modules.
    "exclude_modules",
    "layers_pattern",
    "layers_to_transform",
    "target_modules",
    // These matter only in training.
    "lora_dropout",
    "velora_config",
    // Each of these has an effect only beside an option or a tensor that is refused.
    "astra_config",
    "corda_config",
    "ensure_weight_tying",
    "eva_config",
    "loftq_config",
    "lora_ga_config",
    "megatron_core",
    "qalora_group_size",
];

/// The values of `init_lora_weights` that leave the base model's weights as they are.
const PLAIN_INITS: [&str; 5] = ["gaussian", "eva", "orthogonal", "mica", "nora"];

/// What PEFT takes for `r` and for `lora_alpha` if they are absent.
const DEFAULT_RANK: usize = 8;
/// Each module's name is matched against each pattern, so their number bounds the time that reading takes.
const MAX_PATTERNS: usize = 4096;

pub struct LoraConfig {
    ranks: PerModule<usize>,
    alphas: PerModule<f64>,
    is_rank_stabilized: bool,
}

/// A value that patterns can override.
struct PerModule<T> {
    option: &'static str,
    default: T,
    /// In the file's order. The first that matches wins.
    patterns: Vec<(Regex, T)>,
}

impl LoraConfig {
    pub fn read(json: &Object) -> Result<Self> {
        Ok(Self {
            ranks: PerModule::read(json, "rank_pattern", json.get("r")?.unwrap_or(DEFAULT_RANK))?,
            alphas: PerModule::read(json, "alpha_pattern", json.get("lora_alpha")?.unwrap_or(DEFAULT_RANK as f64))?,
            is_rank_stabilized: json.get("use_rslora")?.unwrap_or(false),
        })
    }

    /// The rank and the scale of `module`, which has the name that transformers gives it.
    pub fn of(&self, module: &str) -> std::result::Result<(usize, f32), String> {
        let (rank, alpha) = (self.ranks.of(module)?, self.alphas.of(module)?);
        let scale = (alpha / if self.is_rank_stabilized { (rank as f64).sqrt() } else { rank as f64 }) as f32;
        if !(1..=MAX_LORA_RANK).contains(&rank) {
            Err(format!("the rank of {module} is {rank}, but must be from 1 to {MAX_LORA_RANK}"))
        } else if !scale.is_finite() {
            Err(format!("lora_alpha is {alpha:e} for {module}, which gives a scale that is not finite"))
        } else {
            Ok((rank, scale))
        }
    }
}

impl<T: Copy + DeserializeOwned> PerModule<T> {
    fn read(json: &Object, option: &'static str, default: T) -> Result<Self> {
        let Some(object) = json.object(option)? else { return Ok(Self { option, default, patterns: Vec::new() }) };
        if object.fields().len() > MAX_PATTERNS {
            return Err(json.invalid(format!("{option} has more than {MAX_PATTERNS} patterns")));
        }
        let pattern = |key: &String| {
            // A pattern must cover whole parts at the end of a module's name.
            let regex = Regex::new(&format!(r"^(?:.*\.)?(?:{key})$"));
            Ok((regex.map_err(|error| json.invalid(format!("{option} has {key:?}: {error}")))?, object.require(key)?))
        };
        Ok(Self { option, default, patterns: object.fields().keys().map(pattern).collect::<Result<_>>()? })
    }

    fn of(&self, module: &str) -> std::result::Result<T, String> {
        for (regex, value) in &self.patterns {
            if regex.is_match(module).map_err(|error| format!("{} cannot be matched: {error}", self.option))? {
                return Ok(*value);
            }
        }
        Ok(self.default)
    }
}

/// Names the first option that would change the adapter's answers, and is not applied. An option that is not known must be off.
pub fn refusal(json: &Object) -> Option<String> {
    if !json.fields().contains_key("peft_type") {
        return Some("its config has no peft_type".to_owned());
    }
    // Another method has other options, so its type is the one to name.
    let options = json.fields().iter();
    options.clone().filter(|(key, _)| *key == "peft_type").chain(options).find_map(|(key, value)| {
        let is_off = value.is_null()
            || value == false
            || value.as_array().is_some_and(Vec::is_empty)
            || value.as_object().is_some_and(|object| object.is_empty());
        let (is_accepted, why) = match key.as_str() {
            "peft_type" => (value == "LORA", "only LORA is supported"),
            "task_type" => (is_off || value == "CAUSAL_LM", "only CAUSAL_LM is supported"),
            "bias" => (is_off || value == "none", "trained biases are not supported"),
            "init_lora_weights" => (
                is_off || is_plain_init(value),
                "that may change the base model's weights; have PEFT convert it to plain LoRA as it saves",
            ),
            "use_dora" => (is_off, "DoRA is not supported"),
            "alora_invocation_tokens" => (is_off, "aLoRA is not supported"),
            "target_parameters" => {
                (is_off, "LoRA on experts is not supported; PEFT may add it if the MLP's projections are targets")
            }
            key => (is_off || APPLIED.contains(&key) || WITHOUT_EFFECT.contains(&key), "that is not supported"),
        };
        (!is_accepted).then(|| format!("it has {key} = {value}, and {why}"))
    })
}

fn is_plain_init(value: &Value) -> bool {
    value == true || value.as_str().is_some_and(|name| PLAIN_INITS.contains(&&*name.to_lowercase()))
}
