//! What the tests of all back ends share: the families' own programs with random weights, and a rig that runs one.

#![allow(dead_code, unused_imports, reason = "each test program uses a part")]

mod latent;
mod model;
mod quantized;
mod recurrent;
mod rig;

use rand::Rng;

pub use self::model::{FAMILIES, Model};
pub use self::quantized::{QUANTIZATIONS, random_quantized};
pub use self::recurrent::{STATE, finished_states, keep_snapshots, recurrent, recurrent_models};
pub use self::rig::{FIRST_HEAD, Rig, SEQUENCES, read, write};

/// No mask, or one that allows no token, a few, or half of them.
pub fn random_mask(rng: &mut impl Rng, vocab: u32) -> Option<std::sync::Arc<[u32]>> {
    let share = [0.0, 0.02, 0.5].get(rng.random_range(0..7))?;
    let word = |_| (0..32).fold(0, |word, bit| word | u32::from(rng.random_bool(*share)) << bit);
    Some((0..vocab.div_ceil(32)).map(word).collect())
}
