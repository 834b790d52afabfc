//! The quantized matrices of a checkpoint, each under the name that its floats would have.

use std::collections::{BTreeMap, HashSet};
use std::sync::Mutex;

use baton_program::{Dtype, FactorType, Tensor, WeightFormat};

use super::Entry;
use super::config::QuantizationConfig;
use super::parts::{Parts, Shape};
use super::reader::Reader;
use super::scheme::Scheme;
use crate::error::Result;

/// How the names end of tensors that change no weight. Most are fixed scales for activations and KV, whose scales Baton
/// finds as it runs.
const PASSED_OVER: &str = ".weight_shape .input_scale .input_global_scale .input_zero_point .output_scale \
    .output_zero_point .activation_scale _proj_activation_scale .q_scale .k_scale .v_scale .kv_scale .prob_scale \
    .k_zero_point .v_zero_point";

#[derive(Debug)]
pub(super) struct Quantized {
    pub config: QuantizationConfig,
    matrices: BTreeMap<String, Parts>,
    /// The names of all their parts.
    parts: HashSet<String>,
    /// Those whose values have passed the check. A program reads a stack of experts once for each expert.
    checked: Mutex<HashSet<String>>,
    /// The last that had to be copied, and its shape. A program may read one many times in a row, as for each head.
    copied: Mutex<Option<(String, Vec<usize>, Tensor)>>,
}

/// A matrix whose parts have the shapes that they should.
struct Matrix {
    shape: Shape,
    scheme: Scheme,
    /// The group of each input, unless groups are runs of inputs.
    groups: Option<Vec<usize>>,
    format: WeightFormat,
}

impl Quantized {
    pub fn new(config: QuantizationConfig, entries: &BTreeMap<String, Entry>) -> Result<Self> {
        let matrices = Parts::find_all(config.method, entries)?;
        let parts = matrices.values().flat_map(Parts::all).map(|part| part.name.clone()).collect();
        Ok(Self { config, matrices, parts, checked: Mutex::default(), copied: Mutex::default() })
    }

    /// The name of each matrix, and the shape of its codes.
    pub fn shapes(&self) -> impl Iterator<Item = (&str, &[usize])> {
        self.matrices.iter().map(|(name, parts)| (&**name, &*parts.codes.entry.shape))
    }

    /// Whether the tensor `name` is a part of a matrix, or is passed over.
    pub fn accounts_for(&self, name: &str) -> bool {
        self.parts.contains(name) || PASSED_OVER.split_whitespace().any(|ending| name.ends_with(ending))
    }

    pub fn has(&self, name: &str) -> bool {
        self.matrices.contains_key(name)
    }

    /// The format of a matrix that it has.
    pub fn format(&self, name: &str, shape: &[usize]) -> Result<WeightFormat> {
        Ok(self.matrix(&self.matrices[name], shape)?.format)
    }

    /// A matrix that it has.
    pub fn map(&self, name: &str, float_shape: &[usize]) -> Result<Tensor> {
        let (parts, mut copied) = (&self.matrices[name], self.copied.lock().expect("reading does not panic"));
        match copied.take() {
            Some(last) if last.0 == name && last.1 == float_shape => return Ok(copied.insert(last).2.clone()),
            _ => {}
        }
        let (method, Matrix { shape, scheme, groups, format }) = (self.config.method, self.matrix(parts, float_shape)?);
        let reader = Reader::new(method, scheme, shape, parts)?;
        let mut checked = self.checked.lock().expect("reading does not panic");
        if !checked.contains(name) {
            reader.check_values(parts)?;
            checked.insert(name.to_owned());
        }
        let tensor = match format {
            WeightFormat::Quantized(quantization) => {
                Tensor::quantized(quantization, [reader.rows(), shape.inputs], reader)
            }
            WeightFormat::Float(dtype) => {
                reader.widened(dtype, float_shape, &groups.unwrap_or_else(|| runs(scheme, shape)))
            }
        };
        if method.has_inputs_first() || format.quantization().is_none() {
            *copied = Some((name.to_owned(), float_shape.to_vec(), tensor.clone()));
        }
        Ok(tensor)
    }

    /// Kernels take only groups that are runs of inputs, and of certain lengths. Any other matrix is widened to floats.
    fn matrix(&self, parts: &Parts, shape: &[usize]) -> Result<Matrix> {
        let shape = parts.shape(self.config.method, shape)?;
        let scheme = parts.scheme(&self.config, shape)?;
        let (groups, scale_type) = (scattered_groups(parts, scheme, shape)?, parts.scales.factor_type());
        let floats = WeightFormat::Float(if scale_type == FactorType::F16 { Dtype::F16 } else { Dtype::Bf16 });
        let format =
            scheme.quantization(scale_type).filter(|_| groups.is_none()).map_or(floats, WeightFormat::Quantized);
        Ok(Matrix { shape, scheme, groups, format })
    }
}

/// The group of each input, where groups are runs.
fn runs(scheme: Scheme, shape: Shape) -> Vec<usize> {
    (0..shape.inputs).map(|input| input / scheme.block[1]).collect()
}

/// The group of each input, if the checkpoint has them in activation order.
fn scattered_groups(parts: &Parts, scheme: Scheme, shape: Shape) -> Result<Option<Vec<usize>>> {
    let Some(part) = &parts.groups else { return Ok(None) };
    let (bytes, count) = (part.entry.map()?, shape.inputs.div_ceil(scheme.block[1]));
    let groups: Vec<_> = bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word) as usize).collect();
    // compressed-tensors fills it with -1 until it is set.
    if bytes.iter().all(|&byte| byte == 0xff) || groups == runs(scheme, shape) {
        return Ok(None);
    }
    match groups.iter().find(|&&group| group >= count) {
        Some(&group) => Err(part.invalid(format!("names group {}, but there are {count}", group as i32))),
        None => Ok(Some(groups)),
    }
}
