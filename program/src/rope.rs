//! Rotary position embeddings (RoPE), as kernels apply them.

/// An index into [`Program::ropes`](crate::Program::ropes).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RopeId(pub usize);

/// Rotates pairs among the first [`width`](Self::width) values of a head, and leaves the rest as they are.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// Each pair's angle per position.
    pub frequencies: Vec<f32>,
    /// Multiplies the cosine and the sine. It is YaRN's attention factor.
    pub scale: f32,
    /// Whether pair `i` is values `2i` and `2i + 1`. Otherwise it is values `i` and `i + width / 2`.
    pub is_interleaved: bool,
}

impl Rope {
    /// For a layer with no RoPE (NoPE): angles of zero for a whole head.
    pub fn none(head_dim: usize) -> Self {
        Self { frequencies: vec![0.0; head_dim / 2], scale: 1.0, is_interleaved: false }
    }

    /// How many values it rotates.
    pub fn width(&self) -> usize {
        2 * self.frequencies.len()
    }
}
