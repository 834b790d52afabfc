//! The operations that other families add to a Llama give the reference's bits.

use baton_kernels::{Activation, Dtype};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::model::{Model, Weights};
use crate::passes::Text;
use crate::rig::{Rig, paths};

/// A model that has every one of them.
pub fn varied(sizes: [usize; 6], layers: usize, dtype: Dtype, window: Option<usize>) -> Model {
    let [hidden, _, heads, kv_heads, head_dim, _] = sizes;
    let (mut model, mut rng) = (Model::with_layers(sizes, layers, dtype, window), SmallRng::seed_from_u64(3));
    let mut vector = |len| Weights::new(dtype, 1, len, || rng.random_range(-2.0..2.0));
    for layer in &mut model.layers {
        layer.biases = Some([heads, kv_heads, kv_heads].map(|heads| vector(heads * head_dim)));
        layer.head_norms = Some([head_dim; 2].map(&mut vector));
        layer.output_norms = Some([hidden; 2].map(&mut vector));
    }
    (model.shape.activation, model.shape.embedding_scale) = (Activation::GeluTanh, (hidden as f32).sqrt());
    model
}

#[test]
fn biases_norms_gelu_and_scaled_embeddings_give_the_bits_of_the_reference_on_every_path() {
    for (sizes, dtype) in [
        ([64, 96, 4, 2, 64, 40], Dtype::Bf16),
        ([50, 37, 3, 1, 34, 33], Dtype::F16),
        ([9, 16, 1, 1, 90, 5], Dtype::F32),
    ] {
        let model = varied(sizes, 2, dtype, Some(9));
        let text = Text::new(&model, 90, 0);
        for isa in paths() {
            text.check(&mut Rig::new(&model, isa, 2, 16), [1, 2, 3, 13, 70], &format!("{sizes:?} on {isa}"));
        }
    }
}
