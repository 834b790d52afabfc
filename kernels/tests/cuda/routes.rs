//! The cache group that records each token's experts.

use std::path::Path;
use std::sync::mpsc;

use baton_batch::{Batch, Input, TrailerWrite};
use baton_checkpoint::Object;
use baton_hicache::{Tag, trailer};
use baton_kernels::Backend;
use baton_kernels::cuda::Cuda;
use baton_models::Architecture;
use baton_program::{Op, Route};
use serde_json::json;

use crate::common::{self, Model, Rig};
use crate::passes::score;
use crate::rig::{EAGER, GRAPHS, bits, on_gpu};

const TAG: Tag = Tag([5; 16]);

/// A model whose routes are not cached, and the same one with them cached.
fn mixtures(top_k: usize, layers: usize, page_tokens: usize) -> [Model; 2] {
    let config = json!({
        "model_type": "qwen3_moe", "hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": layers,
        "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "vocab_size": 50, "use_sliding_window": false,
        // Some ids need both their bytes.
        "num_local_experts": 300, "num_experts_per_tok": top_k, "moe_intermediate_size": 8,
    });
    let read = || Architecture::read(Object::parse(Path::new("config.json"), &config.to_string()).unwrap()).unwrap();
    [read(), read().with_routes().unwrap()].map(|architecture| {
        // It serves only for its random weights.
        let mut model = Model::plain([32, 40, 2, 1, 32, 50]);
        model.program = architecture.whole().clone();
        model.with_capacity(|it| (it.max_rows, it.max_context, it.page_tokens) = (32, 32, page_tokens))
    })
}

/// Runs sequence 0's first `len` tokens, `step` at a time and with no logits request, and finishes its pages.
fn prefill(rig: &mut Rig<Cuda>, len: usize, step: usize) -> Vec<TrailerWrite> {
    let (tokens, page_tokens) = (rig.model.tokens(len, 1), rig.model.capacity.page_tokens);
    let write =
        |(index, page): (usize, &[u32])| TrailerWrite { pages: rig.page(0, index), rows: page.len() as u32, tag: TAG };
    let writes = Vec::from_iter(tokens.chunks(page_tokens).enumerate().map(write));
    for (start, piece) in (0..).step_by(step).zip(tokens.chunks(step)) {
        let chunks = vec![rig.chunk(0, start, Input::Known(piece.to_vec()), Vec::new())];
        let trailer_writes = if start + step >= len { writes.clone() } else { Vec::new() };
        rig.issue(&Batch { chunks, trailer_writes, ..Batch::default() })();
    }
    writes
}

#[test]
fn every_row_stores_the_experts_that_it_ran_in_tiles_that_pass_their_checks_prefilled_or_decoded() {
    needs_gpu!();
    for (top_k, page_tokens, len) in [(3, 16, 11), (17, 3, 5)] {
        let [_, model] = mixtures(top_k, 1, page_tokens);
        let (mut rig, routes) = (on_gpu(&model, EAGER), model.program.routes().unwrap());
        let writes = prefill(&mut rig, len, len);
        let output = model.program.ops.iter().find(|op| matches!(op, Op::Route(_))).and_then(Op::output).unwrap();
        let chosen = rig.backend.read(output, len).unwrap();
        let mut expected = Vec::new();
        for row in chosen.chunks(Route::width(top_k)) {
            expected.extend(row[..top_k].iter().flat_map(|&expert| (expert as u16).to_le_bytes()));
            expected.resize(expected.len().next_multiple_of(routes.token_bytes()), 0);
        }
        assert!(chosen.iter().any(|&expert| expert > 255.0));

        let (mut decoded, layout) = (on_gpu(&model, GRAPHS), rig.layout(routes.group));
        prefill(&mut decoded, len, 1);
        expected.resize(writes.len() * layout.body_bytes(), 0);
        for (write, expected) in writes.iter().zip(expected.chunks(layout.body_bytes())) {
            let (arena, page) = (&*rig.arenas[routes.group], write.pages[routes.group]);
            let (mut tile, span) = (rig.bytes(routes.group, page), layout.page_span(page));
            assert_eq!((&tile[..expected.len()], trailer::check(layout, TAG, 0, &tile)), (expected, Ok(())));
            assert_eq!(decoded.bytes(routes.group, page), tile);
            // SAFETY: nothing else uses the arena.
            let passes = || unsafe { arena.check(&[(span, TAG)]) }.unwrap()[0].is_ok();
            assert!(passes());
            tile[1] ^= 1;
            common::write(arena, &[span], &tile);
            assert!(!passes());
        }
    }
}

#[test]
fn a_layer_is_announced_only_with_its_routes_and_storing_them_changes_no_logprob() {
    needs_gpu!();
    let [plain, routed] = mixtures(2, 3, 16);
    let (mut rig, tokens) = (on_gpu(&routed, GRAPHS), plain.tokens(9, 1));
    let (group, write) = (rig.arenas.len() - 1, TrailerWrite { pages: rig.page(0, 0), rows: 9, tag: TAG });
    let (arena, page, (report, reports)) = (rig.arenas[group].clone(), write.pages[group], mpsc::channel());
    let progress = move |layers: u32| {
        let bytes = common::read(&*arena, &[arena.layout().page_span(page)]);
        report.send(bytes[..layers as usize * arena.layout().layer_bytes()].to_vec()).unwrap();
    };
    let chunks = vec![rig.chunk(0, 0, Input::Known(tokens.clone()), Vec::new())];
    let batch = Batch { chunks, trailer_writes: vec![write], ..Batch::default() };
    rig.backend.step(&batch, Box::new(progress), Box::new(drop));
    let (announced, last) = (Vec::from_iter(reports), rig.bytes(group, page));
    assert!(announced.len() == 3 && announced.iter().all(|tiles| last.starts_with(tiles)));
    assert_eq!(trailer::check(rig.layout(group), TAG, 0, &last), Ok(()));
    assert_eq!(bits(&score(&mut rig, &tokens, 8)), bits(&score(&mut on_gpu(&plain, GRAPHS), &tokens, 8)));
}
