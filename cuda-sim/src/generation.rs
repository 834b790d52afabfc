//! Which GPU generation the devices emulate.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::fault::{Result, ensure};

pub struct Generation {
    /// The compute capability, such as 80 for `sm_80`.
    pub number: u32,
    pub sms: usize,
    pub block_shared_bytes: usize,
    pub sm_shared_bytes: usize,
}

/// An A100, but with the shared memory of a block on sm_86 and sm_89, so that what runs here fits on them all.
const AMPERE: Generation = Generation { number: 80, sms: 4, block_shared_bytes: 99 << 10, sm_shared_bytes: 164 << 10 };
/// An H100, with SMs enough for the largest cluster.
const HOPPER: Generation = Generation { number: 90, sms: 8, block_shared_bytes: 227 << 10, sm_shared_bytes: 228 << 10 };

static IS_HOPPER: LazyLock<AtomicBool> = LazyLock::new(|| {
    let number = std::env::var("BATON_SIM_GENERATION").map_or(AMPERE.number, |text| text.parse().unwrap_or(0));
    AtomicBool::new(is_hopper(number))
});

fn is_hopper(number: u32) -> bool {
    assert!([AMPERE.number, HOPPER.number].contains(&number), "BATON_SIM_GENERATION is 80 or 90");
    number == HOPPER.number
}

impl Generation {
    pub fn current() -> Self {
        if IS_HOPPER.load(Ordering::Relaxed) { HOPPER } else { AMPERE }
    }

    pub fn choose(number: u32) {
        IS_HOPPER.store(is_hopper(number), Ordering::Relaxed);
    }

    pub fn require_hopper(feature: &str) -> Result {
        let number = Self::current().number;
        ensure!(number == HOPPER.number, NotSupported, "{feature} needs sm_90, and the device is sm_{number}");
        Ok(())
    }
}
