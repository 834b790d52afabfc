//! Random numbers for ids and seeds.

pub(crate) fn random() -> u64 {
    getrandom::u64().expect("the system has a source of randomness")
}
