//! Which of a model's matrices are quantized: by its checkpoint, or by `--quantization` as they load.

use std::collections::HashMap;

use baton_checkpoint::CheckpointError;
use baton_program::{Program, Quantization, Quantizer};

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
