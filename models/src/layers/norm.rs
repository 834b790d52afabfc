//! RMS norms.

use baton_program::{Norm, TensorRows, VectorSpec};

use crate::builder::Builder;

/// An RMS norm in the checkpoint.
pub(crate) struct RmsNorm {
    /// The tensor of its weights.
    pub name: String,
    /// Whether it multiplies by one plus its weights.
    pub adds_one: bool,
    /// Multiplies its output. It is folded into the weights as they load.
    pub scale: f32,
}

impl RmsNorm {
    /// A plain one, which is the module `name`.
    pub fn new(name: impl Into<String>) -> Self {
        Self::of_tensor(name.into() + ".weight")
    }

    /// A plain one, whose weights are the tensor `name`.
    pub fn of_tensor(name: String) -> Self {
        Self { name, adds_one: false, scale: 1.0 }
    }

    /// Adds its `width` weights to the program.
    pub(super) fn load(self, model: &mut Builder, width: usize) -> Norm {
        let Self { name, adds_one, scale } = self;
        let parts = vec![TensorRows::new(name, width, 0..width)];
        Norm { weight: model.vector(VectorSpec { parts, adds_one, scale }), epsilon: model.config.norm_epsilon }
    }
}
