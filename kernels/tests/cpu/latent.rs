//! Latent and sparse attention give the reference's bits, however they are run.

use baton_batch::{Batch, Input, TrailerWrite};
use baton_hicache::{Tag, trailer};
use baton_kernels::Backend;
use baton_kernels::reference::select_tokens;
use baton_program::Dtype;
use serde_json::json;

use crate::common::{Model, Rig};
use crate::passes::Text;
use crate::rig::{on_cpu, paths};

/// Runs `len` tokens on every path, with several numbers of threads, page sizes and chunkings.
fn check(model: &Model, len: usize, name: &str) {
    let text = Text::new(model, len, 0);
    let cases: [(usize, usize, &[usize]); 3] =
        [(1, 16, &[len]), (2, 7, &[1, 2, 37, len - 53, 7, 3]), (3, 1, &[len - 15, 11])];
    for isa in paths() {
        // The portable path is slow, and the cases differ in code that it shares with the others.
        for (threads, page, sizes) in
            cases.into_iter().take(if isa == baton_kernels::cpu::Isa::Portable { 2 } else { 3 })
        {
            let case = format!("{name} on {isa}, {threads} threads, pages of {page}");
            text.check(&mut on_cpu(model, isa, threads, page), sizes.iter().copied(), &case);
        }
    }
}

#[test]
fn latent_attention_gives_the_bits_of_the_reference_for_any_shape_threads_page_size_and_chunking() {
    let cases = [
        ([3, 32, 10, 12, 7], Dtype::Bf16, json!({}), 790),
        ([19, 64, 32, 0, 40], Dtype::F16, json!({"q_lora_rank": null}), 200),
        ([128, 32, 2, 4, 1], Dtype::F32, json!({"rope_interleave": false, "q_lora_rank": 9}), 60),
        ([33, 512, 2, 64, 2], Dtype::Bf16, json!({}), 56),
    ];
    for (sizes, dtype, extra, len) in cases {
        let layers = if sizes[1] == 512 { 1 } else { 2 };
        check(&Model::latent("deepseek_v3", sizes, layers, dtype, extra), len, &format!("{sizes:?}"));
    }
}

#[test]
fn sparse_attention_gives_the_bits_of_the_reference_with_ties_pools_and_a_reused_selection() {
    // With one indexer head, the ReLU leaves half of the scores tied at zero.
    for (indexer, layers, len) in [([1, 30, 1], 3, 100), ([35, 200, 1], 2, 260), ([9, 20, 4], 3, 100)] {
        check(&Model::sparse([2, 32, 8, 16, 8], layers, indexer), len, &format!("{indexer:?}"));
    }
}

#[test]
fn a_long_sparse_context_gives_the_bits_of_the_reference_beside_other_sequences() {
    const LEN: usize = 2300;
    let model = Model::sparse([1, 32, 4, 0, 4], 1, [1, 5, 1])
        .with_capacity(|it| (it.max_rows, it.max_context) = (LEN + 30, LEN));
    let texts = [Text::new(&model, LEN, 0), Text::new(&model, 40, 1)];
    for isa in paths() {
        let mut rig = on_cpu(&model, isa, 2, 16);
        for [long, short] in [[0..LEN - 2, 0..30], [LEN - 2..LEN, 30..40]] {
            let (first, second) = (texts[0].chunk(&rig, 0, long, 3), texts[1].chunk(&rig, 1, short, 2));
            assert!(rig.run(vec![second.0, first.0]) == [second.1, first.1].concat(), "{isa}");
        }
    }
}

#[test]
fn ties_go_to_the_lowest_position_and_an_unfinished_pool_is_always_selected() {
    assert_eq!(select_tokens(&[f32::NAN, -0.0, 2.0, 0.0, -1.0, 2.0], 3, 1, 6), [1, 2, 5]);
    assert_eq!(select_tokens(&[1.0, 3.0, 1.0], 2, 2, 7), [0, 1, 2, 3, 6]);
}

#[test]
fn finished_pages_of_both_groups_have_the_references_bytes_and_are_reported_after_both_are_stored() {
    fn finish(mut rig: Rig<impl Backend>) -> Vec<Vec<u8>> {
        let chunks = vec![rig.chunk(0, 0, Input::Known(rig.model.tokens(22, 0)), Vec::new())];
        let write = |(index, rows)| TrailerWrite { pages: rig.page(0, index), rows, tag: Tag([7; 16]) };
        let (result, progress) = rig.start(&Batch {
            chunks,
            trailer_writes: [(0, 16), (1, 6)].map(write).into(),
            weights: Default::default(),
        })();
        assert_eq!((result, progress), (Ok(Vec::new()), vec![1, 2, 3]));
        for (index, group) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
            let bytes = rig.bytes(group, rig.page(0, index)[group]);
            assert_eq!(trailer::check(rig.layout(group), Tag([7; 16]), 0, &bytes), Ok(()));
            assert!(!bytes.windows(4).any(|bytes| bytes == [0xff; 4]), "an earlier owner's bytes remain");
        }
        let tiles: Vec<_> = (0..2).flat_map(|index| rig.tiles(&rig.page(0, index))).collect();
        assert_eq!(tiles.len(), 2 * (3 + 2));
        tiles.into_iter().map(|(_, tile)| tile).collect()
    }
    let model = Model::sparse([2, 64, 8, 16, 8], 3, [4, 8, 4]);
    let expected = finish(Rig::reference(&model));
    paths().into_iter().for_each(|isa| assert!(finish(on_cpu(&model, isa, 2, 16)) == expected, "{isa}"));
}
