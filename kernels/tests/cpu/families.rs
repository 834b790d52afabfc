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
