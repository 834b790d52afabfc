//! A LoRA adapter's folder, as PEFT saves it.

mod config;

use std::collections::BTreeMap;
use std::os::unix::fs::FileExt;
use std::path::Path;

use baton_program::{Dtype, Tensor};

use self::config::LoraConfig;
use crate::error::{CheckpointError, Result};
use crate::json::Object;
use crate::weights::{Entry, PYTORCH, Weights, in_text_model};

const CONFIG: &str = "adapter_config.json";
const TENSORS: &str = "adapter_model.safetensors";
const PICKLED_TENSORS: &str = "adapter_model.bin";
/// PEFT wraps the model twice, and each tensor's name shows it.
const PREFIX: &str = "base_model.model.";
const ENDINGS: [&str; 2] = [".lora_A.weight", ".lora_B.weight"];

/// The update to one matrix: `scale * b * a`.
#[derive(Clone, Debug, PartialEq)]
pub struct LoraPair {
    /// `[rank, inputs]`, in bf16.
    pub a: Tensor,
    /// `[outputs, rank]`, in bf16.
    pub b: Tensor,
    /// It is finite, as every weight is.
    pub scale: f32,
}

/// An adapter, all in memory. Its files are not needed again, so a trainer may overwrite them.
#[derive(Debug)]
pub struct PeftAdapter {
    /// By the name of the base model's tensor.
    pub pairs: BTreeMap<String, LoraPair>,
}

/// From the name of a module's weight, the base checkpoint's name for it with its outputs and inputs, or why it takes no adapter.
type FindTarget<'a> = dyn Fn(&str) -> std::result::Result<(String, [usize; 2]), &'static str> + 'a;

impl PeftAdapter {
    /// Reads `folder`, and refuses by name any option or tensor that would not be applied.
    pub fn open(folder: &Path, find_target: &FindTarget<'_>) -> Result<Self> {
        let refuse = |problem: String| CheckpointError::adapter(folder, problem);
        if !folder.is_dir() {
            return Err(refuse("there is no such folder".to_owned()));
        } else if let Some(file) = [CONFIG, TENSORS].into_iter().find(|file| !folder.join(file).is_file()) {
            let is_pickled = file == TENSORS && folder.join(PICKLED_TENSORS).exists();
            let advice = if is_pickled { format!(", and {PYTORCH} is not supported") } else { String::new() };
            return Err(refuse(format!("it has no {file}{advice}")));
        }
        let json = Object::read(&folder.join(CONFIG))?;
        if let Some(problem) = config::refusal(&json) {
            return Err(refuse(problem));
        }
        let files =
            Files { folder, config: LoraConfig::read(&json)?, entries: Weights::entries_of(&folder.join(TENSORS))? };
        let mut pairs = BTreeMap::new();
        // PEFT saves the base's matrix beside an adapter on an embedding. That adapter is the better thing to refuse.
        let (copies, own): (Vec<_>, Vec<_>) = files.entries.keys().partition(|name| name.contains(".base_layer."));
        for name in own.into_iter().chain(copies) {
            let module = ENDINGS.iter().find_map(|ending| name.strip_prefix(PREFIX)?.strip_suffix(ending));
            let module = module.ok_or_else(|| {
                refuse(format!("tensor {name} is not of the form {PREFIX}MODULE{} or {}", ENDINGS[0], ENDINGS[1]))
            })?;
            let target = find_target(&in_text_model(format!("{module}.weight")));
            let (base, shape) = target.map_err(|why| refuse(format!("tensor {name} is for {why}")))?;
            if name.ends_with(ENDINGS[1]) {
                files.entry(module, ENDINGS[0])?;
            } else if pairs.insert(base.clone(), files.pair(module, shape)?).is_some() {
                return Err(refuse(format!("it adapts {base} under two names")));
            }
        }
        if pairs.is_empty() { Err(refuse(format!("its {TENSORS} has no tensors"))) } else { Ok(Self { pairs }) }
    }

    /// BLAKE3, in hex, of each pair as it is applied.
    pub fn digest(&self) -> String {
        let mut hasher = blake3::Hasher::new_derive_key("baton adapter digest 1");
        for (name, LoraPair { a, b, scale }) in &self.pairs {
            for size in [name.len(), a.rows(), a.columns(), b.rows()] {
                hasher.update(&(size as u64).to_le_bytes());
            }
            hasher.update(name.as_bytes()).update(&scale.to_le_bytes());
            hasher.update(&a.bytes_as(Dtype::Bf16)).update(&b.bytes_as(Dtype::Bf16));
        }
        hasher.finalize().to_string()
    }
}

struct Files<'a> {
    folder: &'a Path,
    config: LoraConfig,
    entries: BTreeMap<String, Entry>,
}

impl Files<'_> {
    fn pair(&self, module: &str, [outputs, inputs]: [usize; 2]) -> Result<LoraPair> {
        let (rank, scale) = self.config.of(module).map_err(|problem| self.refuse(problem))?;
        let a = self.matrix(module, ENDINGS[0], [rank, inputs])?;
        Ok(LoraPair { a, b: self.matrix(module, ENDINGS[1], [outputs, rank])?, scale })
    }

    fn entry(&self, module: &str, ending: &str) -> Result<(&String, &Entry)> {
        let name = format!("{PREFIX}{module}{ending}");
        self.entries.get_key_value(&name).ok_or_else(|| self.refuse(format!("it has no tensor {name}")))
    }

    /// It is read, not mapped: a mapping would crash the process if a trainer cut the file short.
    fn matrix(&self, module: &str, ending: &str, shape: [usize; 2]) -> Result<Tensor> {
        let (name, entry @ Entry { shard, shape: found, .. }) = self.entry(module, ending)?;
        let refuse = |problem: String| self.refuse(format!("tensor {name} {problem}"));
        let dtype =
            entry.float_type().ok_or_else(|| refuse(format!("is {}, and not BF16, F16 or F32", entry.dtype)))?;
        if *found != shape {
            return Err(refuse(format!("has shape {found:?}, but its rank and the model imply {shape:?}")));
        }
        let mut bytes = vec![0; entry.len];
        shard.file.read_exact_at(&mut bytes, entry.offset).map_err(CheckpointError::io(&shard.path))?;
        let rounded = Tensor::new(dtype, &shape, bytes.into()).bytes_as(Dtype::Bf16);
        if !Dtype::Bf16.are_finite(&rounded) {
            return Err(refuse("has a weight that is not finite".to_owned()));
        }
        Ok(Tensor::new(Dtype::Bf16, &shape, rounded))
    }

    fn refuse(&self, problem: String) -> CheckpointError {
        CheckpointError::adapter(self.folder, problem)
    }
}
