//! The order in which a core best reads memory. It decides layouts and prefetches, and never a result.

#[derive(Clone, Copy, Debug, Default)]
pub enum Reading {
    /// One run of addresses after another.
    #[default]
    InOrder,
    /// Many distant runs at once.
    SideBySide,
}

impl Reading {
    /// An Intel core reads far faster side by side, and an AMD core about a quarter faster in order. Other
    /// architectures, which have not been measured, get the plain order.
    pub fn best_here() -> Self {
        #[cfg(target_arch = "x86_64")]
        if !super::x86::is_amd() {
            return Self::SideBySide;
        }
        Self::InOrder
    }
}
