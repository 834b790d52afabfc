//! AMX, Intel's matrix unit. Each of its eight registers holds 16 lines, and together they multiply 32 rows by a panel.
//!
//! Rust has no stable intrinsics for it. The compiler never uses these registers, so they last from one `asm!` to the next.

use std::arch::asm;
use std::arch::x86_64::__cpuid_count;
use std::marker::PhantomData;
use std::sync::OnceLock;

use super::memory::BLOCK;
use super::operands::{SPARE_ROWS, pair};
use super::vector::LINE;
use crate::reference::{self, CHAIN};

/// Lines in a register.
const LINES: usize = 16;
/// Rows that are multiplied at once.
pub const ROWS: usize = 2 * LINES;
const _: () = assert!(ROWS <= SPARE_ROWS);

/// A thread's use of the unit. Registers 0 to 3 are the sums, 4 and 5 the inputs, and 6 and 7 the weights.
pub struct AmxUnit(PhantomData<*const ()>);

/// The operand of `ldtilecfg`.
#[repr(C, align(64))]
struct Shapes {
    palette: u8,
    reserved: [u8; 15],
    line_bytes: [u16; 16],
    lines: [u8; 16],
}

impl AmxUnit {
    /// Zeroes the sums. The unit will never be given more than `rows` rows, and knowing that makes it faster.
    ///
    /// # Safety
    /// The unit must be [present](is_present) and have no [`obstacle`], and this thread must hold no other `AmxUnit`.
    #[inline(always)]
    pub unsafe fn new(rows: usize) -> Self {
        let mut shapes = Shapes { palette: 1, reserved: [0; 15], line_bytes: [0; 16], lines: [0; 16] };
        shapes.line_bytes[..8].fill(LINE as u16);
        shapes.lines[..6].fill(rows.clamp(1, LINES) as u8);
        shapes.lines[6..8].fill(LINES as u8);
        // SAFETY: the caller's promise.
        unsafe { asm!("ldtilecfg [{}]", in(reg) &shapes, options(nostack, readonly, preserves_flags)) };
        Self(PhantomData)
    }

    /// Adds the products of one block of `inputs`, a line for each of `rows` rows, and of a paired panel's `weights`.
    /// The loads are marked as streaming, so that they do not evict each other from the L1 cache.
    ///
    /// # Safety
    /// `2 * LINES` lines of weights must be readable, and [`ROWS`] of inputs.
    #[inline(always)]
    pub unsafe fn add_products(&mut self, inputs: *const f32, rows: usize, weights: *const f32) {
        // SAFETY: the caller's promise.
        unsafe {
            asm!(
                "tileloaddt1 tmm4, [{inputs} + {line}]",
                "tileloaddt1 tmm6, [{weights} + {line} * 2]",
                "tdpbf16ps tmm0, tmm4, tmm6",
                "tileloaddt1 tmm7, [{weights} + {line} * 2 + 64]",
                "tdpbf16ps tmm1, tmm4, tmm7",
                inputs = in(reg) inputs, weights = in(reg) weights, line = in(reg) LINE,
                out("tmm0") _, out("tmm1") _, out("tmm4") _, out("tmm6") _, out("tmm7") _,
                options(nostack, readonly, preserves_flags),
            );
            if rows > LINES {
                asm!(
                    "tileloaddt1 tmm5, [{inputs} + {line}]",
                    "tdpbf16ps tmm2, tmm5, tmm6",
                    "tdpbf16ps tmm3, tmm5, tmm7",
                    inputs = in(reg) inputs.wrapping_add(LINES * BLOCK), line = in(reg) LINE,
                    out("tmm2") _, out("tmm3") _, out("tmm5") _,
                    options(nostack, readonly, preserves_flags),
                );
            }
        }
    }

    /// Moves the sums of `rows` rows to `sums`, as `[row][low, high]`, and leaves zeros.
    ///
    /// # Safety
    /// Two lines for each of [`ROWS`] rows must be writable.
    #[inline(always)]
    pub unsafe fn take_sums(&mut self, rows: usize, sums: *mut f32) {
        macro_rules! take {
            ($low:tt, $high:tt, $to:expr) => {
                asm!(
                    concat!("tilestored [{to} + {line} * 2], ", $low),
                    concat!("tilestored [{to} + {line} * 2 + 64], ", $high),
                    concat!("tilezero ", $low),
                    concat!("tilezero ", $high),
                    to = in(reg) $to, line = in(reg) LINE,
                    out($low) _, out($high) _,
                    options(nostack, preserves_flags),
                )
            };
        }
        // SAFETY: the caller's promise.
        unsafe {
            take!("tmm0", "tmm1", sums);
            if rows > LINES {
                take!("tmm2", "tmm3", sums.add(LINES * 2 * BLOCK));
            }
        }
    }

    /// Multiplies what its registers hold, with no loads. Each round does [`Self::FLOPS_PER_ROUND`] for [`ROWS`] rows.
    pub fn spin(&mut self, rounds: usize) {
        for _ in 0..rounds {
            // SAFETY: the unit is this thread's.
            unsafe {
                asm!(
                    "tdpbf16ps tmm0, tmm4, tmm6",
                    "tdpbf16ps tmm1, tmm4, tmm7",
                    "tdpbf16ps tmm2, tmm5, tmm6",
                    "tdpbf16ps tmm3, tmm5, tmm7",
                    out("tmm0") _, out("tmm1") _, out("tmm2") _, out("tmm3") _,
                    options(nostack, nomem, preserves_flags),
                );
            }
        }
    }

    pub const FLOPS_PER_ROUND: usize = 2 * ROWS * (2 * BLOCK) * (2 * CHAIN);
}

impl Drop for AmxUnit {
    /// Releases the registers. Otherwise each switch of threads would save the registers, and the core could not sleep
    /// deeply.
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the unit is this thread's.
        unsafe { asm!("tilerelease", options(nostack, nomem, preserves_flags)) };
    }
}

pub fn is_present() -> bool {
    /// AMX-BF16 and AMX-TILE, in leaf 7. Any processor with AVX-512 has that leaf.
    const FEATURES: u32 = 1 << 22 | 1 << 24;
    is_x86_feature_detected!("avx512f") && __cpuid_count(7, 0).edx & FEATURES == FEATURES
}

/// Why this process cannot use the unit that its processor has.
pub fn obstacle() -> Option<&'static str> {
    static OBSTACLE: OnceLock<Option<&str>> = OnceLock::new();
    *OBSTACLE.get_or_init(|| {
        if !is_present() {
            return None;
        }
        if !ask_permission() {
            return Some("the system does not allow AMX, which takes Linux 5.16 or later");
        }
        // SAFETY: it is there, and permitted.
        (!unsafe { agrees_with(reference::product) }).then_some("this processor's AMX does not give Baton's bits")
    })
}

/// Linux faults on the first use of the unit in a process that has not asked.
fn ask_permission() -> bool {
    #[cfg(target_os = "linux")]
    {
        const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
        const XFEATURE_XTILEDATA: libc::c_long = 18;
        // SAFETY: the call takes no memory.
        unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0 }
    }
    #[cfg(not(target_os = "linux"))]
    false
}

/// Whether the unit sums as `product` does. Intel's manuals give two different orders, so a later unit might not.
///
/// # Safety
/// As for [`AmxUnit::new`], except that the unit need not agree with the reference.
unsafe fn agrees_with(product: fn(&[f32], &[f32]) -> f32) -> bool {
    const BLOCKS: usize = 3;
    const COLUMNS: usize = 2 * BLOCK;
    // Magnitudes vary widely, so that nearly every addition rounds.
    let operands = |line: usize| -> [f32; BLOCKS * 2 * CHAIN] {
        std::array::from_fn(|at| reference::operand(libm::sinf((line * 1000 + at) as f32).powi(5)))
    };
    let (inputs, weights): (Vec<_>, Vec<_>) = (0..ROWS).map(|at| (operands(at), operands(ROWS + at))).unzip();
    let mut sums = [[0f32; COLUMNS]; ROWS];
    // SAFETY: the caller's promise, and the arrays are of the sizes that the unit takes.
    unsafe {
        let mut unit = AmxUnit::new(ROWS);
        for first in (0..BLOCKS).map(|block| block * 2 * CHAIN) {
            let word = |values: &[f32], at: usize| pair(values[first + CHAIN + at], values[first + at]);
            let lines: Vec<_> = (0..ROWS * CHAIN).map(|at| word(&inputs[at / CHAIN], at % CHAIN)).collect();
            let panel: Vec<_> = (0..CHAIN * COLUMNS).map(|at| word(&weights[at % COLUMNS], at / COLUMNS)).collect();
            unit.add_products(lines.as_ptr(), ROWS, panel.as_ptr());
        }
        unit.take_sums(ROWS, sums.as_mut_ptr().cast());
    }
    let expected = inputs.iter().flat_map(|inputs| weights.iter().map(|weights| product(inputs, weights).to_bits()));
    expected.eq(sums.as_flattened().iter().map(|sum| sum.to_bits()))
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_unit_is_used_if_it_is_permitted_and_not_if_it_sums_in_another_order() {
        if !(is_present() && ask_permission()) {
            return writeln!(std::io::stderr(), "skipped: this machine has no matrix unit").unwrap();
        }
        assert_eq!(obstacle(), None);
        // SAFETY: it is usable.
        assert!(!unsafe { agrees_with(reference::chain) });
    }
}
