//! What a quantized checkpoint's codes mean, whichever package packed them.

use baton_program::{Codes, DOUBLED_FP4, Factor, FactorType, Quantization};

/// The size of a block along a dimension that it covers whole.
pub(super) const WHOLE: usize = Factor::ROW;

/// The package that wrote a checkpoint. It decides the names of the tensors and the order of their bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Method {
    Fp8,
    CompressedTensors,
    Awq,
    /// It stores each zero point less one.
    GptqV1,
    GptqV2,
    Mxfp4,
    ModelOpt,
}

impl Method {
    /// Its `quant_method`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Fp8 => "fp8",
            Self::CompressedTensors => "compressed-tensors",
            Self::Awq => "awq",
            Self::GptqV1 | Self::GptqV2 => "gptq",
            Self::Mxfp4 => "mxfp4",
            Self::ModelOpt => "modelopt",
        }
    }

    /// Whether the first dimension of its tensors runs along a matrix's inputs.
    pub fn has_inputs_first(self) -> bool {
        matches!(self, Self::Awq | Self::GptqV1 | Self::GptqV2)
    }
}

/// The type of a code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Number {
    Int4,
    Int8,
    Fp8,
    /// FP4 with a power of two for each 32.
    Mxfp4,
    /// FP4 with an FP8 scale for each 16, and a global scale.
    Nvfp4,
}

impl Number {
    pub fn name(self) -> &'static str {
        match self {
            Self::Int4 => "INT4",
            Self::Int8 => "INT8",
            Self::Fp8 => "FP8",
            Self::Mxfp4 => "MXFP4",
            Self::Nvfp4 => "NVFP4",
        }
    }

    pub fn codes(self) -> Codes {
        match self {
            Self::Int4 => Codes::Integer { bits: 4, zero: 8 },
            Self::Int8 => Codes::Integer { bits: 8, zero: 128 },
            Self::Fp8 => Codes::Fp8,
            Self::Mxfp4 | Self::Nvfp4 => Codes::Table(DOUBLED_FP4),
        }
    }

    pub fn is_fp4(self) -> bool {
        matches!(self, Self::Mxfp4 | Self::Nvfp4)
    }
}

/// How a matrix is quantized: `weight = (code - zero point) * scale`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Scheme {
    pub number: Number,
    /// The outputs and the inputs that share a scale and a zero point. The last blocks may be smaller.
    pub block: [usize; 2],
    /// Whether every zero point is the middle code.
    pub is_symmetric: bool,
}

impl Scheme {
    pub const MXFP4: Self = Self::symmetric(Number::Mxfp4, [1, 32]);
    pub const NVFP4: Self = Self::symmetric(Number::Nvfp4, [1, 16]);

    pub const fn symmetric(number: Number, block: [usize; 2]) -> Self {
        Self { number, block, is_symmetric: true }
    }

    /// The same, with a block that is [`WHOLE`] wherever it covers a matrix of this `shape`.
    pub fn fitted(self, shape: [usize; 2]) -> Self {
        let fit = |at: usize| if self.block[at] < shape[at] || self.number.is_fp4() { self.block[at] } else { WHOLE };
        Self { block: [fit(0), fit(1)], ..self }
    }

    /// The form that back ends take, with scales of this `kind`. There is none for some sizes of block.
    pub fn quantization(self, kind: FactorType) -> Option<Quantization> {
        let (span, of_row) = (self.block[1], Factor { span: Factor::ROW, kind: FactorType::F32 });
        let scale = (Factor { span, kind }, self.number.is_fp4().then_some(of_row));
        let offset = (!self.is_symmetric).then_some((Factor { span, kind: FactorType::I8 }, Some(scale.0)));
        let quantization = Quantization { name: self.number.name(), codes: self.number.codes(), scale, offset };
        quantization.is_valid().then_some(quantization)
    }

    /// The type that its scales mostly have.
    pub fn usual_scale(self) -> FactorType {
        match self.number {
            Number::Int4 | Number::Int8 => FactorType::F16,
            Number::Fp8 => FactorType::F32,
            Number::Mxfp4 => FactorType::E8m0,
            Number::Nvfp4 => FactorType::E4m3,
        }
    }
}
