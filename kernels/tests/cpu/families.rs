//! Every family's program gives the reference's bits.

use baton_program::Dtype;

use crate::common::{FAMILIES, Model};
use crate::passes::Text;
use crate::rig::{on_cpu, paths};

#[test]
fn every_family_gives_the_bits_of_the_reference_on_every_path() {
    let cases = [
        ([64, 96, 4, 2, 64, 40], Dtype::Bf16),
        ([50, 37, 3, 1, 34, 33], Dtype::F16),
        ([9, 16, 1, 1, 90, 5], Dtype::F32),
    ];
    for (family, (sizes, dtype)) in FAMILIES.into_iter().flat_map(|family| cases.map(|case| (family, case))) {
        let model = Model::of(family, sizes, 2, dtype, Some(9));
        let text = Text::new(&model, 90, 0);
        for isa in paths() {
            text.check(&mut on_cpu(&model, isa, 2, 16), [1, 2, 3, 13, 70], &format!("{family}, {sizes:?} on {isa}"));
        }
    }
}

#[test]
fn layers_with_heads_of_their_own_partial_rope_and_gates_give_the_bits_of_the_reference() {
    let model = Model::of_mixed_layers();
    let text = Text::new(&model, 90, 0);
    for isa in paths() {
        text.check(&mut on_cpu(&model, isa, 2, 16), [1, 2, 3, 13, 70], &isa.to_string());
    }
}

#[test]
fn gemma4_gives_the_bits_of_the_reference_when_only_some_rows_have_logits() {
    for (sizes, dtype) in [([64, 96, 4, 2, 32, 40], Dtype::Bf16), ([50, 37, 3, 3, 34, 33], Dtype::F16)] {
        let model = Model::gemma4(sizes, dtype);
        let text = Text::new(&model, 60, 0);
        for isa in paths() {
            let mut rig = on_cpu(&model, isa, 2, 16);
            for (rows, stride) in [(0..1, 1), (1..30, 4), (30..41, 100), (41..42, 1), (42..60, 1)] {
                let (chunk, expected) = text.chunk(&rig, 0, rows.clone(), stride);
                assert!(rig.run(vec![chunk]) == expected, "rows {rows:?} of {sizes:?} on {isa}");
            }
        }
    }
}
