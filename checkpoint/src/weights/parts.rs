//! The tensors that make up a quantized matrix, under each package's names and in its shapes.

use std::collections::BTreeMap;

use baton_program::FactorType;
use safetensors::Dtype;

use super::Entry;
use super::config::QuantizationConfig;
use super::scheme::{Method, Number, Scheme};
use crate::error::{CheckpointError, Result};

/// What the names of a matrix's tensors end with, in place of `stem`. Of several endings, the first that is there counts.
struct Endings {
    stem: &'static str,
    codes: &'static [&'static str],
    scales: &'static [&'static str],
    zeros: &'static [&'static str],
    global_scale: &'static [&'static str],
    groups: &'static [&'static str],
}

impl Endings {
    fn of(method: Method) -> Self {
        let plain = Self { stem: "", codes: &[""], scales: &["_scale"], zeros: &[], global_scale: &[], groups: &[] };
        match method {
            Method::Fp8 => Self { scales: &["_scale_inv", "_scale"], ..plain },
            Method::CompressedTensors => Self {
                codes: &["_packed", ""],
                zeros: &["_zero_point"],
                global_scale: &["_global_scale"],
                groups: &["_g_idx"],
                ..plain
            },
            Method::Awq | Method::GptqV1 | Method::GptqV2 => Self {
                stem: "weight",
                codes: &["qweight"],
                scales: &["scales"],
                zeros: &["qzeros"],
                groups: &["g_idx"],
                ..plain
            },
            Method::Mxfp4 => Self { codes: &["_blocks"], scales: &["_scales"], ..plain },
            Method::ModelOpt => Self { global_scale: &["_scale_2"], ..plain },
        }
    }
}

/// One of a matrix's tensors.
#[derive(Clone, Debug)]
pub(super) struct Part {
    pub name: String,
    pub entry: Entry,
}

impl Part {
    pub fn invalid(&self, problem: impl std::fmt::Display) -> CheckpointError {
        CheckpointError::invalid(&self.entry.shard.path, format!("tensor {:?} {problem}", self.name))
    }

    /// Packages differ in whether they keep a dimension of 1.
    fn expect(&self, dtypes: &[Dtype], shape: &[usize]) -> Result<()> {
        let squeezed = |shape: &[usize]| Vec::from_iter(shape.iter().copied().filter(|&size| size != 1));
        let (Entry { dtype, shape: found, .. }, wanted) = (&self.entry, squeezed(shape));
        if dtypes.contains(dtype) && squeezed(found) == wanted {
            return Ok(());
        }
        let dtypes = Vec::from_iter(dtypes.iter().map(Dtype::to_string)).join(" or ");
        Err(self.invalid(format!("is {dtype} {found:?}, but config.json implies {dtypes} {wanted:?}")))
    }

    /// The type of the scales that it holds.
    pub fn factor_type(&self) -> FactorType {
        match self.entry.dtype {
            Dtype::U8 | Dtype::F8_E8M0 => FactorType::E8m0,
            Dtype::F8_E4M3 => FactorType::E4m3,
            Dtype::F16 => FactorType::F16,
            Dtype::BF16 => FactorType::Bf16,
            _ => FactorType::F32,
        }
    }
}

#[derive(Debug)]
pub(super) struct Parts {
    pub codes: Part,
    pub scales: Part,
    pub zeros: Option<Part>,
    pub global_scale: Option<Part>,
    /// The group of each input.
    pub groups: Option<Part>,
}

/// The sizes of a matrix, or of several that are stacked.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub count: usize,
    pub outputs: usize,
    pub inputs: usize,
}

impl Parts {
    /// Each quantized matrix among `entries`, under the name that its floats would have.
    pub fn find_all(method: Method, entries: &BTreeMap<String, Entry>) -> Result<BTreeMap<String, Self>> {
        let (endings, mut matrices) = (Endings::of(method), BTreeMap::new());
        for (name, entry) in entries {
            let Some(start) = endings.codes.iter().find_map(|ending| name.strip_suffix(ending)) else { continue };
            let find = |endings: &[&str]| {
                let mut names = endings.iter().map(|ending| format!("{start}{ending}"));
                names.find_map(|name| Some(Part { entry: entries.get(&name)?.clone(), name }))
            };
            let (matrix, codes) =
                (format!("{start}{}", endings.stem), Part { name: name.clone(), entry: entry.clone() });
            // Floats are not codes, even with a scale beside them. That scale is then a tensor that the model has no place for.
            let scales = match find(endings.scales) {
                _ if entry.float_type().is_some() => continue,
                Some(scales) => scales,
                None if matrix == *name => continue,
                None => {
                    return Err(CheckpointError::MissingTensor(format!(
                        "{:?}",
                        format!("{start}{}", endings.scales[0])
                    )));
                }
            };
            if matrix != *name && entries.contains_key(&matrix) {
                return Err(codes.invalid(format!("is a second form of {matrix:?}")));
            }
            let [zeros, global_scale, groups] = [endings.zeros, endings.global_scale, endings.groups].map(find);
            matrices.insert(matrix, Self { codes, scales, zeros, global_scale, groups });
        }
        Ok(matrices)
    }

    pub fn all(&self) -> impl Iterator<Item = &Part> {
        [&self.codes, &self.scales]
            .into_iter()
            .chain([&self.zeros, &self.global_scale, &self.groups].into_iter().flatten())
    }

    /// The sizes of what would be floats of this `shape`.
    pub fn shape(&self, method: Method, shape: &[usize]) -> Result<Shape> {
        match (method, shape) {
            // gpt-oss's floats are transposed, and its blocks are not.
            (Method::Mxfp4, &[count, inputs, outputs]) | (_, &[count, outputs, inputs]) => {
                Ok(Shape { count, outputs, inputs })
            }
            (_, &[outputs, inputs]) => Ok(Shape { count: 1, outputs, inputs }),
            _ => Err(self.codes.invalid("is quantized, but is not a matrix")),
        }
    }

    /// The one scheme in `config` that gives every part the type and the shape that it has.
    pub fn scheme(&self, config: &QuantizationConfig, shape: Shape) -> Result<Scheme> {
        let schemes = config.schemes.iter().map(|scheme| scheme.fitted([shape.outputs, shape.inputs]));
        let mut fitting = schemes.clone().filter(|&scheme| self.check(config.method, scheme, shape).is_ok());
        let Some(first) = fitting.next() else {
            let nearest = schemes.min_by_key(|scheme| self.check_codes(config.method, scheme.number, shape).is_err());
            return Err(self.check(config.method, nearest.expect("a config has a rule"), shape).unwrap_err());
        };
        fitting.try_fold(first, |first, other| match (first.number, first.block) == (other.number, other.block) {
            // Zero points that are there hold under either.
            true => Ok(Scheme { is_symmetric: first.is_symmetric && other.is_symmetric, ..first }),
            false => Err(self.scales.invalid("fits two schemes of config.json that give it different meanings")),
        })
    }

    fn check_codes(&self, method: Method, number: Number, Shape { count, outputs, inputs }: Shape) -> Result<()> {
        let words = |codes: usize| (codes * number.codes().bits()).div_ceil(32);
        let (dtype, shape) = match (number, method) {
            (Number::Fp8, _) => (Dtype::F8_E4M3, [outputs, inputs, 1]),
            (Number::Mxfp4, Method::Mxfp4) => (Dtype::U8, [outputs, inputs.div_ceil(32), 16]),
            (Number::Mxfp4 | Number::Nvfp4, _) => (Dtype::U8, [outputs, inputs.div_ceil(2), 1]),
            (_, Method::Awq) => (Dtype::I32, [inputs, words(outputs), 1]),
            (_, Method::GptqV1 | Method::GptqV2) => (Dtype::I32, [words(inputs), outputs, 1]),
            (Number::Int8, _) if !self.codes.name.ends_with("_packed") => (Dtype::I8, [outputs, inputs, 1]),
            _ => (Dtype::I32, [outputs, words(inputs), 1]),
        };
        self.codes.expect(&[dtype], &[&[count], &shape[..]].concat())
    }

    fn check(&self, method: Method, scheme: Scheme, shape: Shape) -> Result<()> {
        let (Scheme { number, block, is_symmetric }, Shape { count, outputs, inputs }) = (scheme, shape);
        self.check_codes(method, number, shape)?;
        let (rows, groups) = (outputs.div_ceil(block[0]), inputs.div_ceil(block[1]));
        let grid = |rows| if method.has_inputs_first() { [count, groups, rows] } else { [count, rows, groups] };
        let scale_types: &[Dtype] = match number {
            Number::Int4 | Number::Int8 => &[Dtype::F16, Dtype::BF16, Dtype::F32],
            Number::Fp8 => &[Dtype::F32, Dtype::BF16, Dtype::F16, Dtype::F8_E8M0, Dtype::U8],
            Number::Mxfp4 => &[Dtype::U8, Dtype::F8_E8M0],
            Number::Nvfp4 => &[Dtype::F8_E4M3],
        };
        self.scales.expect(scale_types, &grid(rows))?;
        match &self.zeros {
            Some(zeros) if method.has_inputs_first() || zeros.entry.dtype == Dtype::I32 && rows == outputs => {
                zeros.expect(&[Dtype::I32], &grid((outputs * number.codes().bits()).div_ceil(32)))?;
            }
            Some(zeros) if is_symmetric => zeros.expect(&[Dtype::I8, Dtype::U8, Dtype::F8_E4M3], &grid(rows))?,
            Some(zeros) => zeros.expect(&[Dtype::I8], &grid(rows))?,
            None if is_symmetric => {}
            None => {
                return Err(self.codes.invalid("has no zero points, but config.json says that it is not symmetric"));
            }
        }
        match (&self.global_scale, number) {
            (Some(scale), Number::Nvfp4) => scale.expect(&[Dtype::F32], &[count])?,
            (Some(scale), _) => return Err(scale.invalid("is a global scale, which only NVFP4 has")),
            (None, Number::Nvfp4) => return Err(self.codes.invalid("is NVFP4, but has no global scale")),
            (None, _) => {}
        }
        self.groups.iter().try_for_each(|groups| groups.expect(&[Dtype::I32], &[inputs]))
    }
}
