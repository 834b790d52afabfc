//! Manifold-constrained hyper-connections (mHC): several residual streams, which each block reads from and writes to
//! with weights that depend on the token.

use crate::{BufferId, VectorId};

/// Residual streams. A row of their buffer has one after another.
pub const STREAMS: usize = 4;
/// A token's weights: one for reading each stream, one for writing each, and the mixing matrix, source by source.
pub const STREAM_WEIGHTS: usize = (2 + STREAMS) * STREAMS;

/// `output` = the sum of the streams, each times its weight for reading. With no `mixing`, it is their mean.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "the text above names them")]
pub struct ReadStreams {
    pub streams: BufferId,
    pub mixing: Option<StreamMixing>,
    pub output: BufferId,
}

/// Turns a token's logits into its weights, in place.
///
/// A logit is first divided by the RMS of all streams, multiplied by its kind's scale, and given its bias. A weight for
/// reading is then its sigmoid plus `epsilon`, and one for writing twice its sigmoid. The matrix is a softmax of each
/// row, plus `epsilon`, and Sinkhorn's iteration brings the sums of its columns and rows near 1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StreamMixing {
    /// [`STREAM_WEIGHTS`] logits in a row.
    pub weights: BufferId,
    /// One for each logit.
    pub biases: VectorId,
    /// One for each of the three kinds of weight.
    pub scales: VectorId,
    /// Added to the mean square of the streams.
    pub norm_epsilon: f32,
    /// Also added to each sum that Sinkhorn's iteration divides by.
    pub epsilon: f32,
    /// How often the columns are normalised. The rows are between each two.
    pub iterations: u32,
}

/// Mixes the streams by the matrix in `weights`, and adds `input` to each, times its weight for writing. With no
/// `weights`, each stream becomes a copy of `input`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the text above names them")]
pub struct WriteStreams {
    pub input: BufferId,
    pub weights: Option<BufferId>,
    pub streams: BufferId,
}
