//! Which of a model's matrices are quantized: by its checkpoint, or by `--quantization` as they load.

use std::collections::{HashMap, HashSet};

use baton_checkpoint::{Checkpoint, CheckpointError, QuantizationConfig};
use baton_program::{Kept, Program, Quantization, Quantizer};

use crate::Result;

/// Each way to publish quantized weights, and then the other names that SGLang's `--quantization` has for it.
const METHODS: [&[&str]; 7] = [
    &["fp8", "w8a8_fp8"],
    &["compressed-tensors", "compressed_tensors", "w8a8_int8", "w8a8_fp8"],
    &["awq", "awq_marlin", "moe_wna16"],
    &["gptq", "gptq_marlin", "moe_wna16"],
    &["mxfp4"],
    &["modelopt", "modelopt_fp4", "modelopt_fp8"],
    &["gguf"],
];

/// Every value of `--quantization`: those that quantize floats, and those that only confirm a checkpoint's method.
pub fn quantization_names() -> impl Iterator<Item = &'static str> {
    let at_load = Quantizer::NAMED.into_iter().map(|quantizer| quantizer.quantization().name);
    at_load.chain(METHODS.into_iter().flatten().copied())
}

#[derive(Clone, Debug, Default)]
pub(crate) enum Quantized {
    #[default]
    No,
    AtLoad(Quantizer),
    /// The checkpoint's method, and the format of each quantized tensor.
    Stored(&'static str, HashMap<String, Quantization>),
}

impl Quantized {
    /// What a checkpoint with this config probably has. `program` is the whole model's.
    pub fn estimate(config: &QuantizationConfig, program: &Program) -> Result<Self> {
        check_method(config, program)?;
        let parts = program.matrices.iter().flat_map(|spec| &spec.parts);
        let names: HashSet<_> = parts.filter(|part| part.kept == Kept::Floats).map(|part| &*part.name).collect();
        let tensors: HashMap<_, _> = program.tensors().filter(|(name, _)| names.contains(name)).collect();
        let estimate = config.estimator();
        let formats = tensors.into_iter().filter_map(|(name, shape)| Some((name.to_owned(), estimate(name, &shape)?)));
        Ok(Self::Stored(config.method(), formats.collect()))
    }

    /// What `checkpoint` has. It refuses a tensor of the whole model's `program` that is missing or misshapen.
    pub fn find(config: Option<&QuantizationConfig>, program: &Program, checkpoint: &Checkpoint) -> Result<Self> {
        config.map_or(Ok(()), |config| check_method(config, program))?;
        let (mut seen, mut formats) = (HashSet::new(), HashMap::new());
        for (name, shape) in program.tensors().filter(|tensor| seen.insert(tensor.clone())) {
            formats.extend(checkpoint.format(name, &shape)?.quantization().map(|format| (name.to_owned(), format)));
        }
        let mut vectors = program.vectors.iter().flat_map(|spec| &spec.parts);
        if let Some(part) = vectors.find(|part| part.stacking.is_some() && formats.contains_key(&part.name)) {
            return Err(CheckpointError::unsupported(format!("a quantized {}", part.name), "quantized matrices"));
        }
        let method = config.map(QuantizationConfig::method).or((!formats.is_empty()).then_some("gguf"));
        Ok(method.map_or(Self::No, |method| Self::Stored(method, formats)))
    }

    /// What `--quantization name` makes of it.
    pub fn with_flag(self, name: &str) -> Result<Self> {
        let problem = match (&self, Quantizer::named(name)) {
            (Self::Stored(method, _), _) if METHODS.iter().any(|it| it[0] == *method && it.contains(&name)) => {
                return Ok(self);
            }
            (Self::Stored(method, _), _) => {
                format!("the checkpoint is quantized already, as {method}; leave the flag out")
            }
            (_, Some(quantizer)) => return Ok(Self::AtLoad(quantizer)),
            (_, None) => "the checkpoint is not quantized; to quantize it as it loads, give int8, int4 or fp8".into(),
        };
        Err(CheckpointError::QuantizationFlag { name: name.to_owned(), problem })
    }

    pub fn apply(&self, program: &mut Program) {
        match self {
            Self::No => {}
            Self::AtLoad(quantizer) => program.quantize(*quantizer),
            Self::Stored(_, formats) => program.note_stored(|name, _| formats.get(name).copied()),
        }
    }
}

/// gpt-oss stores its experts transposed, so only its own format is known to run along their inputs.
fn check_method(config: &QuantizationConfig, program: &Program) -> Result<()> {
    let mut stackings = program.matrices.iter().flat_map(|spec| &spec.parts).filter_map(|part| part.stacking);
    let (has_transposed_experts, method) = (stackings.any(|it| it.transposed.is_some()), config.method());
    match (has_transposed_experts, method == "mxfp4") {
        (true, false) => Err(CheckpointError::unsupported(format!("{method:?} quantization of gpt-oss"), "mxfp4")),
        (false, true) => {
            Err(CheckpointError::unsupported("\"mxfp4\" quantization outside gpt-oss", "compressed-tensors"))
        }
        _ => Ok(()),
    }
}
