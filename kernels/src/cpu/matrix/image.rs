//! A program's packed matrices as one run of bytes, an *image*, which holds no address. Back ends that are given the
//! same image compute from it in place.
//!
//! ```text
//! arrays, each at a cache line | the index, as JSON | the index's offset (u64 LE)
//! ```

use std::io::{self, Write};
use std::slice;
use std::sync::mpsc;

use baton_program::{Program, Quantization, WeightError, WeightSource};
use serde::{Deserialize, Serialize};

use super::{Matrix, Packing, Scales};
use crate::BackendError;
use crate::cpu::IsaKernels;
use crate::cpu::compact::Patch;
use crate::cpu::memory::{BumpAllocator, SendPtr};
use crate::cpu::thread_pool::ThreadPool;
use crate::cpu::vector::LINE;
use crate::reference::NUMERICS;

/// Images outlive the program that wrote them. Raise this with any change to their bytes, or to how those are read.
const LAYOUT_VERSION: u32 = 1;

/// Holds the bytes of an image.
pub struct Image(Box<dyn AsRef<[u8]> + Send + Sync>);

impl Image {
    /// # Safety
    /// The bytes must be what a [`Packer`] wrote, and stay so, at one address that starts a cache line. Only a back end
    /// whose packer has the same [`layout`](Packer::layout) may be given them.
    pub unsafe fn new(bytes: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        Self(Box::new(bytes))
    }

    /// The segments of each matrix, which point into the image.
    pub(in crate::cpu) fn matrices(&self, kernels: &IsaKernels) -> Vec<Vec<Matrix>> {
        let (bytes, &index_offset) = (*self.0).as_ref().split_last_chunk().expect("an image ends with an offset");
        assert!(bytes.as_ptr().addr().is_multiple_of(LINE), "an image starts at a cache line");
        let (arrays, index) = bytes.split_at(u64::from_le_bytes(index_offset) as usize);
        let index: Vec<Vec<Segment>> = serde_json::from_slice(index).expect("an image has an index");
        index.iter().map(|segments| segments.iter().map(|it| it.matrix(arrays, kernels)).collect()).collect()
    }
}

/// Why an image could not be written.
#[derive(Debug, thiserror::Error)]
pub enum PackError {
    /// The weights cannot be packed, into an image or otherwise.
    #[error(transparent)]
    Backend(#[from] BackendError),
    /// Its destination failed.
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl From<WeightError> for PackError {
    fn from(error: WeightError) -> Self {
        Self::Backend(error.into())
    }
}

/// Packs a back end's matrices into an image, on that back end's threads.
pub struct Packer<'a> {
    pub(in crate::cpu) program: &'a Program,
    pub(in crate::cpu) weights: &'a dyn WeightSource,
    pub(in crate::cpu) kernels: &'a IsaKernels,
    pub(in crate::cpu) pool: &'a mut ThreadPool,
}

impl Packer<'_> {
    /// A digest of all that decides the image, apart from the tensors: the build, the kernels, and which rows of which
    /// tensors the rank keeps in which form.
    pub fn layout(&self) -> String {
        let IsaKernels { lanes, operands, integers, read_order, .. } = self.kernels;
        let build = (LAYOUT_VERSION, env!("CARGO_PKG_VERSION"), NUMERICS, std::env::consts::ARCH);
        let facts = (build, lanes, operands, integers.instructions, read_order, &self.program.matrices);
        blake3::hash(format!("{facts:?}").as_bytes()).to_string()
    }

    /// About the size of the image. Compact matrices take a quarter less, and padding takes a little more.
    pub fn estimated_bytes(&self) -> usize {
        self.program.weight_bytes()
    }

    /// Writes the image. A thread writes each matrix while the next is packed, and then frees it.
    pub fn write(&mut self, out: &mut (dyn Write + Send)) -> Result<(), PackError> {
        let (mut arrays, (sender, packed)) = (Arrays { out, len: 0 }, mpsc::sync_channel(0));
        let (places, saved) = std::thread::scope(|scope| {
            let writer = scope.spawn(|| {
                let save = |(segments, _memory): (Vec<Matrix>, _)| segments.iter().map(|it| arrays.save(it)).collect();
                packed.into_iter().map(save).collect::<io::Result<Vec<Vec<Segment>>>>()
            });
            let mut sent = 0;
            let places = self.program.load_matrices(self.weights, |spec, parts| {
                let mut memory = BumpAllocator::default();
                let segments = Matrix::pack(parts, spec.is_gated, self.kernels, &mut memory, self.pool)?;
                // The writer hangs up only with an error of its own, which is the one reported.
                sender.send((segments, memory)).map_err(|_| io::Error::from(io::ErrorKind::BrokenPipe))?;
                sent += 1;
                Ok::<_, PackError>(sent - 1)
            });
            drop(sender);
            (places, writer.join().expect("writing does not panic"))
        });
        let saved = saved?;
        let index = Vec::from_iter(places?.into_iter().map(|place| &saved[place]));
        arrays.out.write_all(&serde_json::to_vec(&index).expect("an index is plain data"))?;
        Ok(arrays.out.write_all(&(arrays.len as u64).to_le_bytes())?)
    }
}

/// A [`Matrix`] in the index. Offsets in the image take the place of its addresses.
#[derive(Serialize, Deserialize)]
struct Segment {
    data: usize,
    packing: SavedPacking,
    is_gated: bool,
    inputs: usize,
    outputs: usize,
}

#[derive(Serialize, Deserialize)]
enum SavedPacking {
    Compact { patches: usize, starts: usize },
    Bf16,
    F16,
    Fp8 { scales: usize, run: usize, runs: usize },
    Integers(Quantization),
}

impl Segment {
    fn matrix(&self, arrays: &[u8], kernels: &IsaKernels) -> Matrix {
        fn at<T>(arrays: &[u8], offset: usize) -> SendPtr<T> {
            SendPtr(arrays[offset..].as_ptr().cast_mut().cast())
        }
        let empty = Matrix::empty(kernels, self.is_gated, self.inputs, self.outputs);
        let matrix = Matrix { data: at(arrays, self.data), ..empty };
        match self.packing {
            SavedPacking::Compact { patches, starts } => {
                Matrix { packing: Packing::Compact(at(arrays, patches), at(arrays, starts)), ..matrix }
            }
            SavedPacking::Bf16 => matrix,
            SavedPacking::F16 => matrix.of_f16(),
            SavedPacking::Fp8 { scales, run, runs } => {
                Matrix { packing: Packing::Fp8(Scales { values: at(arrays, scales), run, runs }), ..matrix }
            }
            SavedPacking::Integers(quantization) => matrix.of_integers(quantization, kernels),
        }
    }
}

/// The arrays of an image that is being written.
struct Arrays<'a> {
    out: &'a mut (dyn Write + Send),
    len: usize,
}

impl Arrays<'_> {
    fn save(&mut self, matrix: &Matrix) -> io::Result<Segment> {
        let (&Matrix { is_gated, inputs, outputs, .. }, panels) = (matrix, matrix.panels());
        let len = if let Packing::Fp8(_) = matrix.packing { matrix.fp8_len() } else { matrix.bytes() / 2 };
        // SAFETY: these are the sizes that packing gave the arrays.
        unsafe {
            let data = self.append(matrix.data, len)?;
            let packing = match matrix.packing {
                Packing::Compact(patches, starts) => SavedPacking::Compact {
                    patches: self.append::<Patch>(patches, *starts.at(panels))?,
                    starts: self.append(starts, panels + 1)?,
                },
                Packing::Bf16 => SavedPacking::Bf16,
                Packing::F16 => SavedPacking::F16,
                Packing::Fp8(Scales { values, run, runs }) => {
                    SavedPacking::Fp8 { scales: self.append(values, panels * runs * 2 * matrix.lanes)?, run, runs }
                }
                Packing::Integers(layout) => SavedPacking::Integers(layout.quantization),
            };
            Ok(Segment { data, packing, is_gated, inputs, outputs })
        }
    }

    /// Returns the array's offset.
    ///
    /// # Safety
    /// There must be `count` values at `start`, of a type that has no padding.
    unsafe fn append<T>(&mut self, start: SendPtr<T>, count: usize) -> io::Result<usize> {
        // SAFETY: the caller's promise.
        let (bytes, offset) = (unsafe { slice::from_raw_parts(start.0.cast(), count * size_of::<T>()) }, self.len);
        self.len += bytes.len().next_multiple_of(LINE);
        self.out.write_all(bytes)?;
        self.out.write_all(&[0; LINE][..self.len - offset - bytes.len()])?;
        Ok(offset)
    }
}

#[cfg(test)]
mod tests {
    use baton_program::{Codes, Dtype, Factor, FactorType, QuantizedRow, Quantizer, Tensor};

    use super::*;
    use crate::cpu::Isa;
    use crate::cpu::integer_kernel::IntegerKernel;
    use crate::cpu::matrix::OperandLayout::{Chains, Neighbours, Plain};
    use crate::cpu::read_order::ReadOrder::{Interleaved, Sequential};

    /// One weight in `rarity` is so small that a compact matrix needs a patch for it.
    fn floats(dtype: Dtype, rarity: usize) -> Tensor {
        let weight =
            |at: usize| ((at * 7919 % 1009) as f32 - 504.5) * if at.is_multiple_of(rarity) { 1e-12 } else { 1e-3 };
        Tensor::from_values(dtype, &[50, 256], (0..50 * 256).map(weight))
    }

    /// Codes of so many `bits`, with every factor that a format can have.
    fn integers(bits: u8, span: usize) -> Tensor {
        let scale = (Factor { span, kind: FactorType::I8 }, Some(Factor { span: 128, kind: FactorType::F16 }));
        let quantization =
            Quantization { name: "", codes: Codes::Integer { bits, zero: 3 }, scale, offset: Some(scale) };
        Tensor::quantized(quantization, [50, 256], move |row: usize, into: &mut QuantizedRow| {
            (row..).zip(&mut into.codes).for_each(|(at, code)| *code = (at * 7 % (1 << bits)) as u8);
            (row..).zip(into.factors.iter_mut().flatten()).for_each(|(at, factor)| *factor = at as f32);
        })
    }

    #[test]
    fn the_bytes_of_an_image_change_only_with_the_layouts_version() {
        let mut tensors = vec![floats(Dtype::Bf16, 3001), floats(Dtype::Bf16, 3), floats(Dtype::F16, 3001)];
        tensors.extend(Quantizer::NAMED.map(|quantizer| quantizer.apply(floats(Dtype::Bf16, 3001))));
        tensors.extend([integers(5, 32), integers(6, 16)]);
        let (mut hasher, mut pool) = (blake3::Hasher::new(), ThreadPool::new(2, false).unwrap());
        for (lanes, operands, bias) in [(8, Plain, 0), (16, Plain, 128), (16, Neighbours, 128), (16, Chains, 128)] {
            for (read_order, is_gated) in [(Sequential, false), (Sequential, true), (Interleaved, false)] {
                let portable = IsaKernels::choose(Some(Isa::Portable)).unwrap();
                let integers = IntegerKernel { lanes, bias, ..portable.integers };
                let kernels = IsaKernels { lanes, operands, integers, read_order, ..portable };
                for parts in tensors.iter().map(|tensor| [tensor.clone(), tensor.clone()]) {
                    let mut memory = BumpAllocator::default();
                    let matrix = Matrix::pack(&parts, is_gated, &kernels, &mut memory, &mut pool).unwrap()[0];
                    let segment = Arrays { out: &mut hasher, len: 0 }.save(&matrix).unwrap();
                    serde_json::to_writer(&mut hasher, &segment).unwrap();
                }
            }
        }
        let digest = &hasher.finalize().to_string()[..16];
        assert_eq!(
            (LAYOUT_VERSION, digest),
            (1, "54a74c8eb56fb1f7"),
            "raise LAYOUT_VERSION, and record the new digest"
        );
    }
}
