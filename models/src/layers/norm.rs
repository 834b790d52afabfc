//! RMS norms.

use baton_program::{Norm, TensorRows, VectorSpec};

use crate::builder::Builder;

/// An RMS norm in the checkpoint.
pub(crate) struct RmsNorm {
    /// The module's name.
    pub name: String,
    /// Whether it multiplies by one plus its weights.
    pub adds_one: bool,
    /// Multiplies its output. It is folded into the weights as they load.
    pub scale: f32,
}

impl RmsNorm {
    /// A plain one.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), adds_one: false, scale: 1.0 }
    }

    /// Adds its `width` weights to the program.
    pub(super) fn load(self, model: &mut Builder, width: usize) -> Norm {
        let Self { name, adds_one, scale } = self;
        let parts = vec![TensorRows::new(format!("{name}.weight"), width, 0..width)];
        Norm { weight: model.vector(VectorSpec { parts, adds_one, scale }), epsilon: model.config.norm_epsilon }
    }
}
