//! How often one kind of draft token has been right, in one answer.

/// A prior counts as this many tokens.
const PRIOR_TRIALS: f32 = 3.0;
/// What each token leaves of the weight of those before it.
const DECAY: f32 = 0.97;

/// A moving acceptance rate.
#[derive(Clone, Copy)]
pub(crate) struct Acceptance {
    hits: f32,
    trials: f32,
}

impl Acceptance {
    pub const fn expecting(rate: f32) -> Self {
        Self { hits: rate * PRIOR_TRIALS, trials: PRIOR_TRIALS }
    }

    pub fn rate(self) -> f32 {
        self.hits / self.trials
    }

    pub fn record(&mut self, is_hit: bool) {
        *self = Self { hits: self.hits * DECAY + f32::from(is_hit), trials: self.trials * DECAY + 1.0 };
    }
}
