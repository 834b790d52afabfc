//! A forward pass as plain data: what a model family builds, and what every back end runs.
//!
//! - A [`Program`] is one rank's part of a model. It names no device, and holds no weights: it says which rows of which
//!   tensors to load.
//! - Kernels trust a program that has passed [`Program::check`].
//! - [`WeightFormat`] alone knows how a checkpoint stores a weight.

mod adapter;
mod buffer;
mod cache;
mod check;
mod footprint;
mod format;
mod kv_type;
mod op;
mod order;
mod program;
mod quantization;
mod quantizer;
mod rope;
mod routes;
mod split;
mod state;
mod tensor;
mod value_heads;
mod weights;

pub use adapter::{AdaptedMatrix, AdaptedPart, Adapter, MAX_LORA_RANK};
pub use buffer::{Buffer, BufferId, Columns, Precision};
pub use cache::{CacheGroup, CacheKind};
pub use check::ProgramError;
pub use footprint::CacheBytes;
pub use format::{Dtype, WeightFormat};
pub use kv_type::{KvType, SCALE_BLOCK};
pub use op::delta_rule::{ColumnsFrom, Decay, DeltaRule, OutputGate};
pub use op::latent::{
    CachedKey, HeadLinear, IndexTopK, KeyShape, LatentAttend, LatentStore, MAX_KEY_WIDTH, MAX_POOL, RANK_MULTIPLE,
    RotateHeads, Rotation,
};
pub use op::moe::{Experts, MAX_EXPERTS, MAX_GROUPS_OF_EXPERTS, MAX_TOP_K, Route, RouteStore, Scoring};
pub use op::streams::{ReadStreams, STREAM_WEIGHTS, STREAMS, StreamMixing, WriteStreams};
pub use op::{Activation, Combine, Delta, Norm, Op};
pub use program::Program;
pub use quantization::{
    Codes, DOUBLED_FP4, Factor, FactorType, QUANTIZED_BLOCK, Quantization, QuantizedRow, QuantizedRows, ROUNDER,
    fp8_e4m3,
};
pub use quantizer::{NONLINEAR_VALUES, Quantizer};
pub use rope::{Rope, RopeId};
pub use routes::RoutesGroup;
pub use split::{ExpertSplit, Parallelism, SHARD_MULTIPLE, Split, SplitError};
pub use state::{CONVOLUTION_TAPS, RecurrentState};
pub use tensor::Tensor;
pub use weights::{
    InputShard, Kept, MatrixId, MatrixSpec, Stacking, TensorRows, Transposed, VectorId, VectorSpec, WeightError,
    WeightSource,
};
