//! The CPU back end in a rig.

use std::io::Write;
use std::sync::Once;

use baton_kernels::cpu::{Cpu, CpuOptions, Isa};

use crate::common::{Model, Rig};

/// The paths to test. It names the others, past the test harness's capture.
#[allow(clippy::explicit_write, reason = "the harness hides what `eprintln` says in a test that passes")]
pub fn paths() -> Vec<Isa> {
    static SAID: Once = Once::new();
    let available = Isa::available();
    SAID.call_once(|| {
        for isa in Isa::ALL.iter().filter(|isa| !available.contains(isa)) {
            writeln!(std::io::stderr(), "skipped: this machine cannot run the {isa} kernels").unwrap();
        }
    });
    available
}

pub fn on_cpu(model: &Model, isa: Isa, threads: usize, page_tokens: usize) -> Rig<Cpu> {
    let model = model.clone().with_capacity(|capacity| capacity.page_tokens = page_tokens);
    let options = CpuOptions { threads, spin: threads == 2, isa: Some(isa) };
    Rig::new(&model, |program| Cpu::new(program, &model, model.capacity, options))
}
