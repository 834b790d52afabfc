//! Reads the `quantization_config` of each package.
//!
//! The config says which schemes a checkpoint may have. Its tensors say which of them each matrix has, if any.

use std::collections::BTreeSet;
use std::path::Path;

use baton_program::Quantization;
use serde_json::Value;

use super::modules::Modules;
use super::scheme::{Method, Number, Scheme, WHOLE};
use crate::error::{CheckpointError, Result};
use crate::json::Object;

/// ModelOpt may keep its settings in this file alone.
pub(crate) const MODELOPT_CONFIG: &str = "hf_quant_config.json";
const KEY: &str = "quantization_config";
const METHODS: &str = "fp8, compressed-tensors, awq, gptq, mxfp4 and modelopt";
const MAX_RULES: usize = 1024;
/// Of the ignored modules, and of all targets. Later ones are passed over, which only makes an estimate less exact.
const MAX_PATTERNS: usize = 512;
const MAX_BLOCK: usize = 1 << 20;

// The options that are known. Most tell how the weights were found, or how activations and KV may be quantized, and so
// change no weight. Any other option is refused, unless it is empty.
const IGNORE_LISTS: [&str; 4] = ["modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules"];
const COMMON_OPTIONS: &str = "quant_method dequantize packed_modules_mapping kv_cache_scheme kv_cache_quant_algo";
const FP8_OPTIONS: &str = "activation_scheme fmt scale_fmt weight_block_size expert_dtype modules_to_convert \
    weight_per_tensor act_per_tensor";
const INTEGER_OPTIONS: &str = "bits w_bit group_size q_group_size sym zero_point desc_act static_groups lm_head dynamic \
    version format checkpoint_format is_marlin_format pack_dtype pack_impl method meta backend act_group_aware mse \
    damp_percent damp_auto_increment true_sequential tokenizer dataset batch_size pad_token_id model_seqlen \
    max_input_length model_name_or_path model_file_base_name block_name_to_quantize cache_block_outputs \
    module_name_preceding_first_block modules_in_block_to_quantize use_exllama disable_exllama exllama_config \
    use_cuda_fp16 do_fuse fuse_max_seq_len modules_to_fuse";
const DYNAMIC_OPTIONS: &str = "bits group_size sym desc_act mse";
const COMPRESSED_OPTIONS: &str =
    "config_groups format quantization_status global_compression_ratio sparsity_config version";
const GROUP_OPTIONS: &str = "targets weights input_activations output_activations format";
const WEIGHTS_OPTIONS: &str = "num_bits type symmetric strategy group_size block_structure dynamic actorder \
    scale_dtype zp_dtype observer observer_kwargs";
const COMPRESSED_FORMATS: &str = "pack-quantized int-quantized float-quantized naive-quantized mxfp4-pack-quantized \
    nvfp4-pack-quantized mxfp8-quantized mixed-precision";
const MODELOPT_OPTIONS: &str = "quant_algo group_size config_groups producer quant_library";

/// How a safetensors checkpoint is quantized.
#[derive(Clone, Debug)]
pub struct QuantizationConfig {
    pub(super) method: Method,
    /// Those of the rules, each once.
    pub(super) schemes: BTreeSet<Scheme>,
    /// The first that names a module holds for it.
    rules: Vec<Rule>,
    ignored: Modules,
    quantizes_head: bool,
}

#[derive(Clone, Debug)]
struct Rule {
    scheme: Scheme,
    targets: Modules,
    /// Whether groups follow activation order, and so are not runs of inputs.
    is_reordered: bool,
}

impl Rule {
    fn for_all(scheme: Scheme) -> Self {
        Self { scheme, targets: Modules::all(), is_reordered: false }
    }
}

/// The `config.json` of `folder`, with the settings that ModelOpt may have left beside it.
pub(crate) fn with_modelopt_config(folder: &Path, config: Object) -> Result<Object> {
    if config.object(KEY)?.is_some() {
        return Ok(config);
    }
    let beside = Object::read_optional(&folder.join(MODELOPT_CONFIG))?;
    Ok(if beside.fields().is_empty() { config } else { config.with(KEY, beside.fields().clone().into()) })
}

impl QuantizationConfig {
    /// Reads it from all of `config.json`. It refuses a method or an option that it does not know.
    pub fn read(config: &Object) -> Result<Option<Self>> {
        let Some(json) = find(config)? else { return Ok(None) };
        let json = json.object("quantization")?.unwrap_or(json);
        let name = json.get::<String>("quant_method")?.map(|name| name.to_lowercase());
        let name = name.or_else(|| json.fields().contains_key("quant_algo").then(|| "modelopt".into()));
        let mut ignored = Vec::new();
        let (options, method, rules) = match name.as_deref() {
            Some("fp8") => (FP8_OPTIONS, Method::Fp8, fp8(&json)?),
            Some("compressed-tensors" | "compressed_tensors") => {
                (COMPRESSED_OPTIONS, Method::CompressedTensors, compressed_tensors(&json)?)
            }
            Some("awq") => (INTEGER_OPTIONS, Method::Awq, awq(&json)?),
            Some("gptq") => (INTEGER_OPTIONS, gptq_version(&json)?, gptq(&json, &mut ignored)?),
            Some("mxfp4") => ("", Method::Mxfp4, vec![Rule::for_all(Scheme::MXFP4)]),
            Some("modelopt" | "modelopt_fp4" | "modelopt_fp8") => {
                (MODELOPT_OPTIONS, Method::ModelOpt, modelopt(&json)?)
            }
            Some(name) => return Err(CheckpointError::unsupported(format!("{name:?} quantization"), METHODS)),
            None => return Err(CheckpointError::unsupported("quantization with no quant_method", METHODS)),
        };
        check_options(&json, &format!("{options} {COMMON_OPTIONS} {}", IGNORE_LISTS.join(" ")))?;
        if !(1..=MAX_RULES).contains(&rules.len()) {
            return Err(json.invalid(format!("{KEY} has {} schemes, but must have 1 to {MAX_RULES}", rules.len())));
        }
        for list in IGNORE_LISTS {
            ignored.extend(json.get::<Vec<String>>(list)?.unwrap_or_default());
        }
        let quantizes_head = json.get("lm_head")?.unwrap_or(method == Method::CompressedTensors);
        let schemes = rules.iter().map(|rule| rule.scheme).collect();
        Ok(Some(Self { method, schemes, rules, ignored: Modules::new(ignored), quantizes_head }))
    }

    /// Its `quant_method`.
    pub fn method(&self) -> &'static str {
        self.method.name()
    }

    /// A guess at the format of a matrix from its name and shape, for a checkpoint that is not at hand.
    pub fn estimator(&self) -> impl Fn(&str, &[usize]) -> Option<Quantization> {
        let is_ignored = self.ignored.matcher(MAX_PATTERNS);
        let patterns = MAX_PATTERNS.div_ceil(self.rules.len());
        let rules: Vec<_> = self.rules.iter().map(|rule| (rule, rule.targets.matcher(patterns))).collect();
        move |name, shape| {
            let module = name.strip_suffix(".weight").unwrap_or(name);
            let is_kept = match self.method {
                Method::Mxfp4 => shape.len() < 3,
                _ => module.contains("embed_tokens") || module == "lm_head" && !self.quantizes_head,
            };
            let (rule, _) = rules.iter().find(|(_, is_target)| !is_kept && is_target(module))?;
            let scheme = rule.scheme.fitted(*shape.last_chunk()?);
            scheme.quantization(scheme.usual_scale()).filter(|_| !rule.is_reordered && !is_ignored(module))
        }
    }

    /// All of it that can change a weight's value. Page keys are rooted in this text.
    pub(crate) fn identity(&self) -> String {
        let describe = |Scheme { number, block: [outputs, inputs], is_symmetric }: Scheme| {
            format!("{} {outputs} {inputs} {is_symmetric}", number.name())
        };
        let schemes = BTreeSet::from_iter(self.schemes.iter().copied().map(describe));
        let version = if self.method == Method::GptqV2 { " v2" } else { "" };
        format!("{}{version}: {}", self.method(), Vec::from_iter(schemes).join(", "))
    }
}

/// The object that has the settings. MLX's is `quantization`.
fn find(config: &Object) -> Result<Option<Object>> {
    for place in [Some(config.clone()), config.object("text_config")?].into_iter().flatten() {
        for key in [KEY, "compression_config", "quantization"] {
            if let Some(found) = place.object(key)?.filter(|found| !found.fields().is_empty()) {
                return Ok(Some(found));
            }
        }
    }
    Ok(None)
}

/// `known` has their names, with spaces between.
fn check_options(json: &Object, known: &str) -> Result<()> {
    let is_empty = |value: &Value| {
        value.is_null()
            || value.as_array().is_some_and(Vec::is_empty)
            || value.as_object().is_some_and(|it| it.is_empty())
    };
    match json.fields().iter().find(|(key, value)| !is_empty(value) && !known.split_whitespace().any(|it| it == *key)) {
        Some((key, _)) => Err(CheckpointError::unsupported(format!("the option {key:?} in {KEY}"), "leaving it out")),
        None => Ok(()),
    }
}

/// The value of `key` in lower case, if it has one. It must be one of the words of `supported`.
fn choice(json: &Object, key: &str, supported: &str) -> Result<Option<String>> {
    let Some(value) = json.get::<Value>(key)? else { return Ok(None) };
    let word = value.as_str().map_or_else(|| value.to_string(), str::to_lowercase);
    if supported.split_whitespace().any(|it| it == word) {
        return Ok(Some(word));
    }
    let supported = Vec::from_iter(supported.split_whitespace()).join(", ");
    Err(CheckpointError::unsupported(format!("{key} {value} in {KEY}"), supported))
}

fn required_choice(json: &Object, key: &str, supported: &str) -> Result<String> {
    choice(json, key, supported)?.ok_or_else(|| json.invalid(format!("{KEY} lacks {key}")))
}

/// A block's size along one dimension, which -1 makes whole.
fn extent(json: &Object, key: &str, size: i64) -> Result<usize> {
    match usize::try_from(size) {
        Ok(size @ 1..=MAX_BLOCK) => Ok(size),
        _ if size == -1 => Ok(WHOLE),
        _ => Err(json.invalid(format!("{key} has {size}, but must be -1 or from 1 to {MAX_BLOCK}"))),
    }
}

fn block(json: &Object, key: &str) -> Result<[usize; 2]> {
    let [outputs, inputs]: [i64; 2] = json.require(key)?;
    Ok([extent(json, key, outputs)?, extent(json, key, inputs)?])
}

fn group(json: &Object, key: &str) -> Result<[usize; 2]> {
    Ok([1, extent(json, key, json.require(key)?)?])
}

fn fp8(json: &Object) -> Result<Vec<Rule>> {
    choice(json, "fmt", "e4m3")?;
    choice(json, "scale_fmt", "float ue8m0")?;
    choice(json, "expert_dtype", "fp8")?;
    choice(json, "activation_scheme", "dynamic static")?;
    let blocks = match json.get::<Value>("weight_block_size")? {
        Some(_) => vec![block(json, "weight_block_size")?],
        None => vec![[WHOLE, WHOLE], [1, WHOLE]],
    };
    Ok(blocks.into_iter().map(|block| Rule::for_all(Scheme::symmetric(Number::Fp8, block))).collect())
}

fn compressed_tensors(json: &Object) -> Result<Vec<Rule>> {
    choice(json, "format", COMPRESSED_FORMATS)?;
    if let Some(sparsity) = json.object("sparsity_config")? {
        choice(&sparsity, "format", "dense")?;
    }
    let groups = json.object("config_groups")?.ok_or_else(|| json.invalid(format!("{KEY} lacks config_groups")))?;
    let mut rules = Vec::new();
    for name in groups.fields().keys() {
        let Some(group) = groups.object(name)? else { continue };
        check_options(&group, GROUP_OPTIONS)?;
        let Some(weights) = group.object("weights")? else { continue };
        choice(&group, "format", COMPRESSED_FORMATS)?;
        let order = choice(&weights, "actorder", "false weight static true group dynamic")?;
        rules.push(Rule {
            scheme: compressed_scheme(&weights)?,
            targets: Modules::new(group.get::<Vec<String>>("targets")?.unwrap_or_default()),
            is_reordered: matches!(order.as_deref(), Some("true" | "group" | "dynamic")),
        });
    }
    // A group that names its modules goes before one for all of a class.
    rules.sort_by_key(|rule| rule.targets.has_all);
    Ok(rules)
}

fn compressed_scheme(json: &Object) -> Result<Scheme> {
    check_options(json, WEIGHTS_OPTIONS)?;
    choice(json, "dynamic", "false")?;
    let block = match choice(json, "strategy", "tensor channel group tensor_group block")?.as_deref() {
        Some("tensor") => [WHOLE, WHOLE],
        Some("channel") => [1, WHOLE],
        Some("block") => block(json, "block_structure")?,
        None if json.get::<Value>("group_size")?.is_none() => [WHOLE, WHOLE],
        _ => group(json, "group_size")?,
    };
    let is_float = choice(json, "type", "int float")?.is_some_and(|kind| kind == "float");
    let number = match (is_float, &*required_choice(json, "num_bits", "4 8")?) {
        (false, "4") => Number::Int4,
        (false, _) => Number::Int8,
        (true, "8") => Number::Fp8,
        _ if block == Scheme::MXFP4.block => Number::Mxfp4,
        _ if block == Scheme::NVFP4.block => Number::Nvfp4,
        _ => return Err(CheckpointError::unsupported("FP4 with another group_size", "16 and 32")),
    };
    let symmetric = choice(json, "symmetric", if is_float { "true" } else { "true false" })?;
    Ok(Scheme { number, block, is_symmetric: symmetric.is_none_or(|it| it == "true") })
}

fn awq(json: &Object) -> Result<Vec<Rule>> {
    for key in ["version", "format", "checkpoint_format"] {
        choice(json, key, "gemm")?;
    }
    choice(json, "zero_point", "true")?;
    choice(json, "pack_dtype", "int32")?;
    let either = |usual, old| if json.fields().contains_key(old) { old } else { usual };
    required_choice(json, either("bits", "w_bit"), "4")?;
    let block = group(json, either("group_size", "q_group_size"))?;
    Ok(vec![Rule::for_all(Scheme { number: Number::Int4, block, is_symmetric: false })])
}

fn gptq_version(json: &Object) -> Result<Method> {
    choice(json, "is_marlin_format", "false")?;
    choice(json, "pack_dtype", "int32")?;
    let formats = [choice(json, "checkpoint_format", "gptq gptq_v2")?, choice(json, "format", "gptq gptq_v2")?];
    // GPTQModel's `checkpoint_format` is that of the file, and `format` may be that of the model in memory.
    let is_v2 = formats.into_iter().flatten().next().is_some_and(|format| format == "gptq_v2");
    Ok(if is_v2 { Method::GptqV2 } else { Method::GptqV1 })
}

/// Each key of `dynamic` is a regex. It leaves modules out (`-:`), or gives them settings of their own.
fn gptq(json: &Object, ignored: &mut Vec<String>) -> Result<Vec<Rule>> {
    let (dynamic, mut rules) = (json.object("dynamic")?, Vec::new());
    let rule = |own: &Object, targets| -> Result<Rule> {
        let with = |key: &str| if own.fields().contains_key(key) { own } else { json };
        let number = if required_choice(with("bits"), "bits", "4 8")? == "4" { Number::Int4 } else { Number::Int8 };
        let (block, is_symmetric) = (group(with("group_size"), "group_size")?, with("sym").get("sym")? == Some(true));
        let is_reordered = with("desc_act").get("desc_act")? == Some(true) && json.get("static_groups")? != Some(true);
        Ok(Rule { scheme: Scheme { number, block, is_symmetric }, targets, is_reordered })
    };
    for (dynamic, key) in dynamic.iter().flat_map(|dynamic| dynamic.fields().keys().map(move |key| (dynamic, key))) {
        if let Some(regex) = key.strip_prefix("-:") {
            ignored.push(format!("re:{regex}"));
        } else if let Some(own) = dynamic.object(key)? {
            check_options(&own, DYNAMIC_OPTIONS)?;
            rules.push(rule(&own, Modules::new([format!("re:{}", key.trim_start_matches("+:"))]))?);
        }
    }
    rules.push(rule(json, Modules::all())?);
    Ok(rules)
}

fn modelopt(json: &Object) -> Result<Vec<Rule>> {
    let scheme = match &*required_choice(json, "quant_algo", "nvfp4 w4a16_nvfp4 fp8 fp8_per_channel_per_token")? {
        "fp8" => Scheme::symmetric(Number::Fp8, [WHOLE, WHOLE]),
        "fp8_per_channel_per_token" => Scheme::symmetric(Number::Fp8, [1, WHOLE]),
        _ => choice(json, "group_size", "16").map(|_| Scheme::NVFP4)?,
    };
    Ok(vec![Rule::for_all(scheme)])
}
