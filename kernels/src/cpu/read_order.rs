//! The order in which a core best reads memory. It decides layouts and prefetches, and never a result.

#[derive(Clone, Copy, Debug, Default)]
pub enum ReadOrder {
    /// One run of addresses after another.
    #[default]
    Sequential,
    /// Many distant runs at once.
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
    Interleaved,
}

impl ReadOrder {
    /// An Intel core reads far faster interleaved, and an AMD core about a quarter faster sequentially. Other
    /// architectures, which have not been measured, read sequentially.
    pub fn best_here() -> Self {
        #[cfg(target_arch = "x86_64")]
        if !super::x86::is_amd() {
            return Self::Interleaved;
        }
        Self::Sequential
    }
}
