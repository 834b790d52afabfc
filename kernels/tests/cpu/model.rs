//! A small random model, and its forward pass through the reference, one token at a time.

use baton_kernels::{Activation, Dtype, Shape, Split, Tensor, reference};
use half::{bf16, f16};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

pub const LAYERS: usize = 2;

/// A tensor as a checkpoint has it, and the values that the back end should use.
pub struct Weights {
    dtype: Dtype,
    /// After one byte that misaligns them.
    bytes: Vec<u8>,
    rows: Vec<Vec<f32>>,
}

impl Weights {
    pub fn new(dtype: Dtype, rows: usize, columns: usize, mut value: impl FnMut() -> f32) -> Self {
        let (mut bytes, is_vector) = (vec![0], rows == 1);
        let kept = |x: f32| if is_vector { x } else { reference::operand(x) };
        let mut encode = |x: f32| match dtype {
            Dtype::Bf16 => (bytes.extend(bf16::from_f32(x).to_le_bytes()), kept(bf16::from_f32(x).to_f32())).1,
            Dtype::F16 => (bytes.extend(f16::from_f32(x).to_le_bytes()), f16::from_f32(x).to_f32()).1,
            Dtype::F32 => {
                (bytes.extend(x.to_le_bytes()), if is_vector { x } else { kept(bf16::from_f32(x).to_f32()) }).1
            }
        };
        let rows = (0..rows).map(|_| (0..columns).map(|_| encode(value())).collect()).collect();
        Self { dtype, bytes, rows }
    }

    pub fn tensor(&self) -> Tensor<'_> {
        Tensor { dtype: self.dtype, rows: self.rows.len(), columns: self.rows[0].len(), bytes: &self.bytes[1..] }
    }

    fn times(&self, inputs: &[f32]) -> Vec<f32> {
        let operands: Vec<f32> = inputs.iter().map(|&x| reference::operand(x)).collect();
        self.rows.iter().map(|row| reference::product(&operands, row)).collect()
    }
}

pub struct Layer {
    pub qkv: [Weights; 3],
    pub output: Weights,
    pub gate: Weights,
    pub up: Weights,
    pub down: Weights,
    /// For the residual after attention, and after the MLP.
    pub norms: [Weights; 2],
    pub biases: Option<[Weights; 3]>,
    pub head_norms: Option<[Weights; 2]>,
    pub output_norms: Option<[Weights; 2]>,
}

/// The even layers are one group. The odd ones are the other, and have the window.
pub struct Model {
    pub shape: Shape,
    pub window: Option<usize>,
    pub table: Weights,
    pub first_norm: Weights,
    pub layers: Vec<Layer>,
}

/// The sizes are hidden, intermediate, heads, KV heads, head_dim and vocabulary.
pub fn shape([hidden, intermediate, heads, kv_heads, head_dim, vocab]: [usize; 6]) -> Shape {
    let (norm_epsilon, attention_scale) = (1e-5, (head_dim as f32).powf(-0.5));
    let (max_rows, max_chunks, max_context) = (1024, 8, 1024);
    Shape {
        hidden,
        intermediate,
        heads,
        kv_heads,
        head_dim,
        vocab,
        norm_epsilon,
        attention_scale,
        embedding_scale: 1.0,
        activation: Activation::Silu,
        split: Split::WHOLE,
        max_rows,
        max_chunks,
        max_context,
    }
}

impl Model {
    pub fn new(sizes: [usize; 6], dtype: Dtype, window: Option<usize>) -> Self {
        Self::with_layers(sizes, LAYERS, dtype, window)
    }

    pub fn with_layers(sizes: [usize; 6], layers: usize, dtype: Dtype, window: Option<usize>) -> Self {
        let [hidden, intermediate, heads, kv_heads, head_dim, vocab] = sizes;
        let mut rng = SmallRng::seed_from_u64(1);
        let mut random = |rows, columns: usize| {
            let limit = if rows == 1 { 2.0 } else { 2.0 / (columns as f32).sqrt() };
            Weights::new(dtype, rows, columns, || rng.random_range(-limit..limit))
        };
        let layer = |_| Layer {
            qkv: [heads, kv_heads, kv_heads].map(|heads| random(heads * head_dim, hidden)),
            output: random(hidden, heads * head_dim),
            gate: random(intermediate, hidden),
            up: random(intermediate, hidden),
            down: random(hidden, intermediate),
            norms: [(); 2].map(|()| random(1, hidden)),
            biases: None,
            head_norms: None,
            output_norms: None,
        };
        let layers = (0..layers).map(layer).collect();
        Self { shape: shape(sizes), window, table: random(vocab, hidden), first_norm: random(1, hidden), layers }
    }

    pub fn window(&self, layer: usize) -> Option<usize> {
        self.window.filter(|_| layer % 2 == 1)
    }

    pub fn frequencies(&self, layer: usize) -> Vec<f32> {
        let (pairs, theta) = (self.shape.head_dim / 2, [1e4_f32, 500.0][layer % 2]);
        (0..pairs).map(|pair| theta.powf(-(pair as f32) / pairs as f32)).collect()
    }

    pub fn tokens(&self, len: usize, seed: u64) -> Vec<u32> {
        let mut rng = SmallRng::seed_from_u64(seed);
        (0..len).map(|_| rng.random_range(0..self.shape.vocab as u32)).collect()
    }

    /// The logits at every position.
    pub fn logits(&self, tokens: &[u32]) -> Vec<Vec<f32>> {
        let mut caches = vec![vec![Cache::default(); self.shape.kv_heads]; self.layers.len()];
        let activate = match self.shape.activation {
            Activation::Silu => reference::gated_silu,
            Activation::GeluTanh => reference::gated_gelu,
        };
        let logits = |&token: &u32| {
            let mut residual: Vec<_> =
                self.table.rows[token as usize].iter().map(|x| x * self.shape.embedding_scale).collect();
            let mut normed = self.norm(&residual, &self.first_norm);
            for (index, (layer, caches)) in self.layers.iter().zip(&mut caches).enumerate() {
                let mut add_and_norm = |mut delta: Vec<f32>, half: usize| {
                    if let Some(weights) = &layer.output_norms {
                        delta = self.norm(&delta, &weights[half]);
                    }
                    residual.iter_mut().zip(delta).for_each(|(x, delta)| *x += delta);
                    self.norm(&residual, &layer.norms[half])
                };
                normed = add_and_norm(layer.output.times(&self.attend(index, &normed, caches)), 0);
                let gated = layer.gate.times(&normed).into_iter().zip(layer.up.times(&normed));
                let activated: Vec<f32> = gated.map(|(gate, up)| activate(gate, up)).collect();
                normed = add_and_norm(layer.down.times(&activated), 1);
            }
            self.table.times(&normed)
        };
        tokens.iter().map(logits).collect()
    }

    fn norm(&self, row: &[f32], weight: &Weights) -> Vec<f32> {
        reference::norm(row, &weight.rows[0], self.shape.norm_epsilon)
    }

    fn attend(&self, layer: usize, normed: &[f32], caches: &mut [Cache]) -> Vec<f32> {
        let Shape { heads, kv_heads, head_dim, attention_scale, .. } = self.shape;
        let Layer { qkv, biases, head_norms, .. } = &self.layers[layer];
        let mut qkv = qkv.each_ref().map(|weights| weights.times(normed));
        for (values, bias) in qkv.iter_mut().zip(biases.iter().flatten()) {
            values.iter_mut().zip(&bias.rows[0]).for_each(|(x, bias)| *x += bias);
        }
        for (values, weight) in qkv.iter_mut().zip(head_norms.iter().flatten()) {
            *values = values.chunks(head_dim).flat_map(|head| self.norm(head, weight)).collect();
        }
        let [mut q, mut k, v] = qkv;
        let position = caches[0].keys.len();
        for head in q.chunks_mut(head_dim).chain(k.chunks_mut(head_dim)) {
            reference::rope(head, position as u32, &self.frequencies(layer));
        }
        let round = |head: &[f32]| head.iter().map(|&x| reference::cached(x).to_f32()).collect();
        for ((cache, key), value) in caches.iter_mut().zip(k.chunks(head_dim)).zip(v.chunks(head_dim)) {
            cache.keys.push(round(key));
            cache.values.push(round(value));
        }
        let first = (position + 1).saturating_sub(self.window(layer).unwrap_or(usize::MAX));
        let attend = |(head, query)| {
            let cache: &Cache = &caches[head / (heads / kv_heads)];
            reference::attend(query, attention_scale, first, &cache.keys[first..], &cache.values[first..])
        };
        q.chunks(head_dim).enumerate().flat_map(attend).collect()
    }
}

#[derive(Clone, Default)]
struct Cache {
    keys: Vec<Vec<f32>>,
    values: Vec<Vec<f32>>,
}

/// No mask, or one that allows no token, a few, or half of them.
pub fn random_mask(rng: &mut impl Rng, vocab: u32) -> Option<std::sync::Arc<[u32]>> {
    let share = [0.0, 0.02, 0.5].get(rng.random_range(0..7))?;
    let word = |_| (0..32).fold(0, |word, bit| word | u32::from(rng.random_bool(*share)) << bit);
    Some((0..vocab.div_ceil(32)).map(word).collect())
}
