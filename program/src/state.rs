//! What a recurrent layer keeps for a sequence.

/// The tokens that the short causal convolution reads: the current one, and the three before it.
pub const CONVOLUTION_TAPS: usize = 4;

/// The sizes of what a recurrent layer keeps for one value head. Its tile has, as f32, the state matrix and then the
/// convolution's history: the head's Q, K and V of the last tokens, before the convolution, the oldest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecurrentState {
    /// Values in a head of Q or K, and rows of the matrix.
    pub key_dim: usize,
    /// Values in a head of V, and columns of the matrix.
    pub value_dim: usize,
}

impl RecurrentState {
    /// Each size is a multiple of this.
    pub const DIM_MULTIPLE: usize = 32;
    /// The largest size. A GPU keeps a whole matrix in one block's registers.
    pub const MAX_DIM: usize = 128;

    /// Whether the kernels take these sizes.
    pub fn is_supported(self) -> bool {
        let fits = |dim: usize| (1..=Self::MAX_DIM).contains(&dim) && dim.is_multiple_of(Self::DIM_MULTIPLE);
        fits(self.key_dim) && fits(self.value_dim)
    }

    /// Values in the matrix.
    pub fn matrix_values(self) -> usize {
        self.key_dim * self.value_dim
    }

    /// Values in the head's Q, K and V of one token.
    pub fn channels(self) -> usize {
        2 * self.key_dim + self.value_dim
    }

    /// Bytes of the matrix and the history.
    pub fn bytes(self) -> usize {
        size_of::<f32>() * (self.matrix_values() + (CONVOLUTION_TAPS - 1) * self.channels())
    }
}
