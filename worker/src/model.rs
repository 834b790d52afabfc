//! The flags that say which model is served, and how clients see it.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use baton_daemon::count;
use baton_models::Model;
use baton_program::{KvType, Quantizer};
use baton_request::{Failure, ModelCard, SamplingDefaults};
use clap::builder::{PossibleValue, PossibleValuesParser};

/// The model.
#[derive(Clone, Debug, clap::Args)]
pub struct ModelFlags {
    /// A model on the Hugging Face hub (owner/name, owner/name:quant for GGUF, either with @revision), a folder, or a GGUF file
    #[arg(long, alias = "model", value_name = "MODEL", default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    pub model_path: String,
    /// How its weights are kept.
    #[command(flatten)]
    pub quantization: QuantizationFlag,
    /// How KV is kept in every tier: auto (bf16), or int8 or fp8_e4m3, which take about half the bytes
    #[arg(long, value_name = "TYPE", default_value = "auto")]
    pub(crate) kv_cache_dtype: KvType,
    /// The name that clients see [default: the model path]
    #[arg(long, value_name = "NAME")]
    served_model_name: Option<String>,
    /// The name of the weights, which every reply gives, until an update
    #[arg(long, value_name = "NAME", default_value = "default", value_parser = parse_version)]
    pub(crate) weight_version: String,
    /// Cache the experts that each token is routed to, so that requests can ask for them with return_routed_experts
    #[arg(long)]
    enable_return_routed_experts: bool,
    /// The most tokens in a prompt and its answer together [default: the model's limit]
    #[arg(long, alias = "max-model-len", value_name = "TOKENS", value_parser = count(2, 1 << 24))]
    pub(crate) context_length: Option<usize>,
    /// A Jinja file to use in place of the model's chat template
    #[arg(long, value_name = "FILE")]
    pub(crate) chat_template: Option<PathBuf>,
    /// The format of tool calls, by SGLang's or vLLM's name, such as hermes [default: what the chat template shows]
    #[arg(long, value_name = "NAME")]
    tool_call_parser: Option<String>,
    /// The format of reasoning, such as qwen3, or none [default: what the chat template shows]
    #[arg(long, value_name = "NAME")]
    reasoning_parser: Option<String>,
    /// Whose defaults a request gets for temperature, top_p and the like: the model's generation config, or OpenAI's
    #[arg(long, value_name = "WHOSE", default_value = "model", value_parser = ["model", "openai"])]
    sampling_defaults: String,
}

/// How the weights are kept.
#[derive(Clone, Debug, PartialEq, Eq, clap::Args)]
pub struct QuantizationFlag {
    /// Quantize a 16-bit model as it loads: int8, int4 or fp8. A quantized checkpoint needs no flag
    #[arg(id = "quantization", long = "quantization", value_name = "FORMAT", hide_possible_values = true)]
    #[arg(value_parser = quantizations())]
    pub name: Option<String>,
}

/// The names that only confirm a checkpoint's method are not offered.
fn quantizations() -> PossibleValuesParser {
    let value = |name| PossibleValue::new(name).hide(Quantizer::named(name).is_none());
    PossibleValuesParser::new(baton_models::quantization_names().map(value))
}

fn parse_version(text: &str) -> Result<String, Failure> {
    baton_server::check_version("it", text).map(|()| text.to_owned())
}

impl ModelFlags {
    /// The model in `folder`, as these flags would have it.
    pub fn open(&self, folder: &Path) -> anyhow::Result<Model> {
        let model =
            Model::open(folder)?.quantized(self.quantization.name.as_deref())?.with_kv_type(self.kv_cache_dtype);
        match self.enable_return_routed_experts {
            true => model.with_routes().context("--enable-return-routed-experts cannot be used"),
            false => Ok(model),
        }
    }

    pub(crate) fn card(&self, model: &Model, context_length: usize) -> anyhow::Result<ModelCard> {
        let mut card = model.card(self.served_model_name.as_ref().unwrap_or(&self.model_path))?;
        card.context_length = context_length as u32;
        if let Some(path) = &self.chat_template {
            ensure!(path.is_file(), "--chat-template takes a Jinja file, and there is none at {path:?}");
            let template = baton_checkpoint::read_text(path).context("cannot read the --chat-template")?;
            (card.chat_template, card.tool_use_template) = (Some(template), None);
        }
        (card.tool_call_parser, card.reasoning_parser) = (self.tool_call_parser.clone(), self.reasoning_parser.clone());
        baton_server::check_parsers(&card).map_err(anyhow::Error::msg)?;
        if self.sampling_defaults == "openai" {
            card.sampling = SamplingDefaults::default();
        }
        Ok(card)
    }
}
