//! The gated delta rule: close to the reference, and the same bits however it is run.

use std::collections::BTreeMap;

use baton_batch::{Batch, Input, LogitsRequest, NextToken};
use baton_hicache::{HostArena, KvMemory};
use baton_kernels::Backend;
use baton_kernels::reference::delta_rule::{self, matrix_index};
use baton_program::{BufferId, Dtype, Op};

use crate::common::{Rig, STATE, finished_states, keep_snapshots, read, recurrent_models};
use crate::rig::{BF16_ERROR, EAGER, GRAPHS, assert_close, bits, on_gpu};

const TOKENS: usize = 37;

/// Runs `sequences` side by side in chunks of `sizes`. Returns the logprobs and states of the last, whose tokens are always the same.
fn run(
    rig: &mut Rig<impl Backend>,
    sequences: usize,
    sizes: &[usize],
    stride: usize,
) -> (Vec<f32>, BTreeMap<usize, Vec<u8>>) {
    let (mut logprobs, mut start) = (Vec::new(), 0);
    for size in sizes {
        let chunk = |sequence: usize| {
            let tokens = &rig.model.tokens(TOKENS + 1, (sequences - sequence) as u64)[start..=start + size];
            let given = |(row, &token)| LogitsRequest {
                row,
                next_token: NextToken::Given(token),
                logprobs: Some(0),
                token_ids: None,
            };
            let requests = (0..).zip(&tokens[1..]).map(given).collect();
            let chunk = rig.chunk(sequence, start, Input::Known(tokens[..*size].to_vec()), requests);
            keep_snapshots(chunk, rig.model.capacity.page_tokens, stride)
        };
        let chunks = (0..sequences).map(chunk).collect();
        let scored = rig.run(chunks);
        logprobs.extend(scored[scored.len() - size..].iter().map(|scored| scored.logprob.unwrap()));
        start += size;
    }
    assert_eq!(start, TOKENS);
    (logprobs, finished_states(rig, sequences - 1, TOKENS, stride))
}

#[test]
fn from_the_same_inputs_the_delta_rule_gives_the_references_state_and_its_output_within_a_rounding() {
    needs_gpu!();
    for (name, model) in recurrent_models() {
        let (mut rig, program) = (on_gpu(&model, EAGER), &model.program);
        let index = program.ops.iter().position(|op| matches!(op, Op::DeltaRule(_))).unwrap();
        let Op::DeltaRule(rule) = &program.ops[index] else { unreachable!() };
        rig.backend.select_ops(&Vec::from_iter(0..=index));
        let chunks = vec![rig.chunk(0, 0, Input::Known(model.tokens(TOKENS, 0)), Vec::new())];
        rig.run(chunks.clone());

        let buffers =
            Vec::from_iter((0..program.buffers.len()).map(|id| rig.backend.read(BufferId(id), TOKENS).unwrap()));
        let row = |row: usize| {
            Vec::from_iter(buffers.iter().map(|all| all.chunks(all.len() / TOKENS).nth(row).unwrap().to_vec()))
        };
        let mut rows = Vec::from_iter((0..TOKENS).map(row));
        let arena = HostArena::new(rig.layout(STATE).clone(), rig.arenas[STATE].pages()).unwrap();
        let (vectors, batch) = (
            program.load_vectors(&model).unwrap(),
            Batch { chunks, trailer_writes: Vec::new(), weights: Default::default() },
        );
        // SAFETY: the GPU has accepted the batch, for an arena of this size.
        unsafe { delta_rule::run(rule, program, &vectors, &arena, &batch, &mut Vec::from_iter(&mut rows)) };
        for (&got, &exact) in buffers[rule.output.0].iter().zip(rows.iter().flat_map(|row| &row[rule.output.0])) {
            assert_close(got, exact.into(), BF16_ERROR * f64::from(exact.abs()) + 1e-3, name);
        }

        let ((state, heads), layout) = (rule.heads(program), arena.layout());
        let last = rig.page(0, 2)[STATE];
        let pages = [rig.bytes(STATE, last), read(&arena, &[layout.page_span(last)])];
        for head in 0..heads {
            let values = |page: &Vec<u8>| {
                Vec::from_iter(Dtype::F32.decode(&page[head * layout.tile_bytes()..][..state.bytes()]))
            };
            let ([got, exact], threads) = (pages.each_ref().map(values), 2 * state.value_dim);
            assert_eq!(got[state.matrix_values()..], exact[state.matrix_values()..], "the history of {name}");
            for (at, &got) in got[..state.matrix_values()].iter().enumerate() {
                let (own_row, thread) = (at / 4 / threads, at / 4 % threads);
                let (row, column) = (own_row / 4 * 32 + thread % 8 * 4 + own_row % 4, thread / 8 * 4 + at % 4);
                assert_close(got, exact[matrix_index(state, row, column)].into(), 1e-4, (name, head, row, column));
            }
        }
    }
}

#[test]
fn recurrent_models_have_the_same_bits_in_any_batch_chunking_and_graph_with_any_snapshots() {
    needs_gpu!();
    for (name, mut model) in recurrent_models() {
        // Three chunks then share two blocks.
        model.capacity.max_chunks = 2;
        let (logprobs, states) = run(&mut on_gpu(&model, EAGER), 1, &[TOKENS], 1);
        // Every step is padded. The second of each size replays its graph.
        let (got, kept) = run(&mut on_gpu(&model, GRAPHS), 3, &[1, 1, 1, 13, 1, 13, 7], 2);
        assert_eq!(bits(&got), bits(&logprobs), "{name}");
        assert!(kept.len() == 2 && kept.iter().all(|(entry, page)| *page == states[entry]), "{name}");
        model.capacity.page_tokens = 5;
        assert_eq!(bits(&run(&mut on_gpu(&model, GRAPHS), 1, &[2, 33, 2], 100).0), bits(&logprobs), "{name}");
    }
}
