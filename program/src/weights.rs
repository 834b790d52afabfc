//! Which rows of which tensors a program needs.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use crate::{Dtype, Quantization, Quantizer, Tensor};

/// An index into [`Program::matrices`](crate::Program::matrices).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MatrixId(pub usize);

/// An index into [`Program::vectors`](crate::Program::vectors).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VectorId(pub usize);

/// Where tensors come from: a checkpoint, or the random weights of a test or a benchmark.
pub trait WeightSource {
    /// The tensor `name`, which must have this shape: `[outputs, inputs]` for a matrix, and `[length]` for a vector.
    fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor, WeightError>;
}

/// Why a tensor cannot be read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct WeightError(pub String);

/// Some rows of a matrix in the checkpoint, or some values of a vector.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorRows {
    /// The tensor's name.
    pub name: String,
    /// How many rows the tensor has.
    pub rows: usize,
    /// The rows that this rank loads. The others are never read.
    pub own: Range<usize>,
    /// Set if this rank keeps only some columns of those rows.
    pub input_shard: Option<InputShard>,
    /// Set if the tensor holds many such matrices or vectors.
    pub stacking: Option<Stacking>,
    /// Set for a vector that is stored with several dimensions. Its rows are then the tensor's values, in their order.
    pub stored_shape: Option<Vec<usize>>,
    /// Set if the matrix is the transpose of some of the tensor's rows. Then `rows` and `own` count the tensor's columns.
    pub transposed: Option<Transposed>,
    /// How they are kept in memory.
    pub kept: Kept,
}

/// Where a rank's [inputs](MatrixSpec::inputs) are among those of a matrix whose ranks share out its inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InputShard {
    /// Its first. It is a multiple of [`SHARD_MULTIPLE`](crate::SHARD_MULTIPLE).
    pub first: usize,
    /// How many the whole matrix has.
    pub all: usize,
}

/// How some rows of a matrix are kept in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kept {
    /// As floats, unless the program is [quantized](crate::Program::quantize).
    Floats,
    /// As floats even then, because they are few and the model is sensitive to their rounding.
    SensitiveFloats,
    /// As the checkpoint has quantized them. This serves only to count their bytes: the tensor that is read decides.
    Stored(Quantization),
    /// Quantized as they are read.
    Quantized(Quantizer),
}

impl Kept {
    /// Bytes in a row of `inputs` weights. Back ends keep floats in 16 bits, and no code in under 4.
    pub(crate) fn row_bytes(self, inputs: usize) -> usize {
        let quantization = match self {
            Self::Floats | Self::SensitiveFloats => return 2 * inputs,
            Self::Stored(quantization) => quantization,
            Self::Quantized(quantizer) => quantizer.quantization(),
        };
        quantization.row_bytes(inputs) + inputs * 4_usize.saturating_sub(quantization.codes.bits()) / 8
    }
}

/// The rows of a tensor that are the inputs of a transposed matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transposed {
    /// The row of the first input.
    pub first: usize,
    /// How many rows the tensor has.
    pub rows: usize,
}

/// One entry of a tensor whose first dimension counts experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stacking {
    /// The entry.
    pub index: usize,
    /// How many the tensor has.
    pub count: usize,
    /// With `(offset, step)`, the tensor's last dimension counts rows, and row `r` is at `offset + step * r` along it.
    pub transposed: Option<(usize, usize)>,
}

impl TensorRows {
    /// The rows `own` of a tensor that is one matrix or vector of `rows` rows.
    pub fn new(name: impl Into<String>, rows: usize, own: Range<usize>) -> Self {
        let (input_shard, stacking, stored_shape, transposed) = Default::default();
        Self { name: name.into(), rows, own, input_shard, stacking, stored_shape, transposed, kept: Kept::Floats }
    }

    /// The inputs of the whole matrix, if this rank has `inputs`.
    pub fn all_inputs(&self, inputs: usize) -> usize {
        self.input_shard.map_or(inputs, |shard| shard.all)
    }

    /// This rank's `inputs` columns of `whole`, which has one for each input of the whole matrix.
    pub fn own_inputs(&self, whole: Tensor, inputs: usize) -> Tensor {
        match self.input_shard {
            Some(InputShard { first, .. }) => whole.slice_columns(first..first + inputs),
            None => whole,
        }
    }

    /// The same rows, which are never quantized as they are loaded.
    pub fn sensitive(self) -> Self {
        Self { kept: Kept::SensitiveFloats, ..self }
    }

    /// The values `own` of a tensor of any `shape`, as a part of a vector.
    pub fn flattened(name: impl Into<String>, shape: &[usize], own: Range<usize>) -> Self {
        Self { stored_shape: Some(shape.to_vec()), ..Self::new(name, shape.iter().product(), own) }
    }

    /// The shape of the tensor. A vector has no `inputs`.
    pub(crate) fn shape(&self, inputs: Option<usize>) -> Vec<usize> {
        if let Some(Transposed { rows, .. }) = self.transposed {
            return vec![rows, self.rows];
        }
        if let Some(shape) = &self.stored_shape {
            return shape.clone();
        }
        let inputs = inputs.map(|inputs| self.all_inputs(inputs));
        let is_transposed = self.stacking.is_some_and(|stacking| stacking.transposed.is_some());
        let entry = if is_transposed { [inputs, Some(self.rows)] } else { [Some(self.rows), inputs] };
        self.stacking.map(|stacking| stacking.count).into_iter().chain(entry.into_iter().flatten()).collect()
    }

    fn read(&self, source: &dyn WeightSource, inputs: Option<usize>) -> Result<Tensor, WeightError> {
        let stored = self.read_stored(source, inputs)?;
        // Whole rows are quantized, so that the weights are those of a lone rank.
        let kept = if let Kept::Quantized(quantizer) = self.kept { quantizer.apply(stored) } else { stored };
        Ok(self.own_inputs(kept, inputs.unwrap_or(1)))
    }

    fn read_stored(&self, source: &dyn WeightSource, inputs: Option<usize>) -> Result<Tensor, WeightError> {
        let (tensor, own) = (source.tensor(&self.name, &self.shape(inputs))?, self.own.clone());
        if let Some(Transposed { first, .. }) = self.transposed {
            return Ok(tensor.slice(first..first + inputs.unwrap_or(1)).columns_as_rows(own));
        }
        Ok(match self.stacking {
            None if self.stored_shape.is_some() => tensor.flattened().slice(own),
            None => tensor.slice(own),
            Some(Stacking { index, transposed, .. }) if tensor.format().quantization().is_some() => {
                let (offset, step) = transposed.unwrap_or((0, 1));
                let first = index * self.rows + offset + step * own.start;
                tensor.select_rows(own.len(), move |row| first + step * row)
            }
            Some(Stacking { index, transposed: None, .. }) => tensor.entry(index, self.rows).slice(own),
            Some(Stacking { index, transposed: Some((offset, step)), .. }) => {
                let inputs = self.all_inputs(inputs.unwrap_or(1));
                tensor.entry(index, inputs).columns_as_rows(own.map(|row| offset + step * row))
            }
        })
    }
}

/// A rank's shard of a matrix, `[outputs, inputs]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MatrixSpec {
    /// The outputs of each part come after those of the part before.
    pub parts: Vec<TensorRows>,
    /// Columns that this rank has of each part.
    pub inputs: usize,
    /// Whether the parts are a gate matrix and an up matrix, which give one output together.
    pub is_gated: bool,
}

impl MatrixSpec {
    /// How many values a product with it gives for each row.
    pub fn outputs(&self) -> usize {
        self.rows() / if self.is_gated { 2 } else { 1 }
    }

    /// How many weights this rank has of it.
    pub fn weights(&self) -> usize {
        self.rows() * self.inputs
    }

    /// The bytes that this rank keeps of it.
    pub(crate) fn bytes(&self) -> usize {
        let is_widened = self.is_widened(&self.parts, |part| part.kept);
        let kept = |part: &TensorRows| if is_widened { Kept::Floats } else { part.kept };
        self.parts.iter().map(|part| part.own.len() * kept(part).row_bytes(self.inputs)).sum()
    }

    fn rows(&self) -> usize {
        self.parts.iter().map(|part| part.own.len()).sum()
    }

    /// Parts may differ in `format`, except that a gate and an up matrix are multiplied as one. If those differ, both
    /// become bf16.
    fn is_widened<P, F: PartialEq>(&self, parts: &[P], format: impl Fn(&P) -> F) -> bool {
        self.is_gated && format(&parts[0]) != format(&parts[1])
    }

    /// Has `load` make the matrix from its parts.
    pub(crate) fn load<M, E: From<WeightError>>(
        &self,
        source: &dyn WeightSource,
        load: impl FnOnce(&[Tensor]) -> Result<M, E>,
    ) -> Result<M, E> {
        load_finite(&self.parts, source, Some(self.inputs), |mut parts| {
            if self.is_widened(&parts, Tensor::format) {
                for part in &mut parts {
                    *part = Tensor::new(Dtype::Bf16, &[part.rows(), part.columns()], part.bytes_as(Dtype::Bf16));
                }
            }
            load(&parts)
        })
    }
}

/// Gives `load` the tensors of `parts`, and refuses any that has a weight or a scale that is not finite.
fn load_finite<M, E: From<WeightError>>(
    parts: &[TensorRows],
    source: &dyn WeightSource,
    inputs: Option<usize>,
    load: impl FnOnce(Vec<Tensor>) -> Result<M, E>,
) -> Result<M, E> {
    // Quantized rows are read only as they are packed, so a bad one is known afterwards.
    let spoiled = Arc::new(OnceLock::new());
    let read = |(index, part): (usize, &TensorRows)| {
        let spoiled = Arc::clone(&spoiled);
        Ok(part.read(source, inputs)?.checked(move || _ = spoiled.set(index)))
    };
    let loaded = load(parts.iter().enumerate().map(read).collect::<Result<_, WeightError>>()?)?;
    match spoiled.get().map(|&index| &parts[index].name) {
        Some(name) => Err(WeightError(format!("tensor {name} has a weight or a scale that is not finite")).into()),
        None => Ok(loaded),
    }
}

/// A norm's weights or a bias. Back ends keep it as f32.
#[derive(Clone, Debug, PartialEq)]
pub struct VectorSpec {
    /// The values of each part come after those of the part before.
    pub parts: Vec<TensorRows>,
    /// Whether 1 is added to each stored value. Some families store a norm's weights less one.
    pub adds_one: bool,
    /// Multiplies each value, after that.
    pub scale: f32,
}

impl VectorSpec {
    /// How many values this rank has of it.
    pub fn length(&self) -> usize {
        self.parts.iter().map(|part| part.own.len()).sum()
    }

    pub(crate) fn read(&self, source: &dyn WeightSource) -> Result<Vec<f32>, WeightError> {
        let adjusted = |value: f32| if self.adds_one { value + 1.0 } else { value } * self.scale;
        load_finite(&self.parts, source, None, |parts| {
            Ok(parts.iter().flat_map(Tensor::values).map(adjusted).collect())
        })
    }
}
