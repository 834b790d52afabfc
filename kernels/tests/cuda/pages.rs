//! What the device writes into pages: rotated K, V and trailers.

use std::sync::Arc;
use std::sync::mpsc;

use baton_batch::{Batch, TrailerWrite};
use baton_hicache::{PageId, Span, Tag, trailer};
use baton_kernels::{Backend, Capacity};
use baton_program::{Dtype, Op, Program, Rope, VectorId};
use half::bf16;
use rand::rngs::SmallRng;
use rand::{RngCore, SeedableRng};
use serde_json::json;

use crate::common::{self, FIRST_HEAD, Model};
use crate::rig::{self, BF16_ERROR, EAGER, GRAPHS, assert_close, on_gpu, on_gpu_with_pages};

#[test]
fn biases_head_norms_and_rope_match_f64_at_near_and_far_positions_and_k_and_v_land_in_their_rows() {
    needs_gpu!();
    let mut rng = SmallRng::seed_from_u64(1);
    let sizes = [(32, 16, 0), (80, 7, 1000), (256, 1, 90), (64, 64, 1_000_000)];
    let families = ["mistral", "qwen2", "qwen3", "both"];
    for ((head_dim, page_tokens, start), family) in sizes.into_iter().flat_map(|sizes| families.map(|it| (sizes, it))) {
        let is_partial = family == "both";
        let of = |family| {
            let mut extra = json!({"rms_norm_eps": 0.05, "rope_theta": 5e5});
            if is_partial {
                extra["partial_rotary_factor"] = json!(if head_dim == 80 { 0.6 } else { 0.5 });
                extra["rope_scaling"] = json!({"rope_type": "yarn", "factor": 4});
            }
            let model = Model::with(family, [8, 8, 4, 2, head_dim, 8], 4, Dtype::Bf16, extra);
            model.with_capacity(|it| (it.max_context, it.page_tokens) = (start + 20, page_tokens))
        };
        let is_last_store = |op: &Op| matches!(op, Op::RopeStore { layer: 3, .. });
        let mut model = of(if family == "both" { "qwen3" } else { family });
        let Program { ops, vectors, .. } = &mut model.program;
        let Some(Op::RopeStore { bias, head_norms, rope, .. }) = ops.iter_mut().find(|op| is_last_store(op)) else {
            unreachable!()
        };
        if family == "both" {
            // No family has a bias and norms together.
            *bias = Some(VectorId(vectors.len()));
            vectors.extend(of("qwen2").program.vectors.into_iter().find(|vector| vector.parts.len() == 3));
        }
        let (bias, head_norms, rope) = (*bias, *head_norms, *rope);
        let bias = bias.map(|bias| model.vector(bias));
        let head_norms = head_norms.map(|norms| norms.map(|norm| model.vector(norm.weight)));
        let Rope { frequencies, scale, .. } = &model.program.ropes[rope.0];
        let (pairs, scale) = (frequencies.len(), f64::from(*scale));
        assert_eq!((2 * pairs < head_dim, scale > 1.0), (is_partial, is_partial));
        let mut rig = on_gpu_with_pages(&model, EAGER, &[96; 2]);
        rig.poison(|_| true);
        rig.select(is_last_store);
        let mut chunk = rig.rows(0, start % page_tokens, 20);
        chunk.start = start as u32;
        for table in Arc::make_mut(&mut chunk.pages) {
            table.splice(..0, vec![PageId::SCRATCH; start / page_tokens]);
        }
        let qkv = rig::random(&mut rng, 20 * 8 * head_dim);
        rig.backend.write(rig.buffer("qkv"), &qkv).unwrap();
        rig.run(vec![chunk.clone()]);

        let (rotated, layout) = (rig.backend.read(rig.buffer("qkv"), 20).unwrap(), rig.layout(1));
        for (index, (given, in_place)) in qkv.chunks(head_dim).zip(rotated.chunks(head_dim)).enumerate() {
            let (position, head) = (start + index / 8, index % 8);
            let stored = |kv_head: usize, half: usize| {
                let row = half * page_tokens + position % page_tokens;
                let at = layout.layer_bytes() + kv_head * layout.tile_bytes() + row * 2 * head_dim;
                let page = rig.bytes(1, chunk.pages[1][position / page_tokens]);
                page[at..][..2 * head_dim].as_chunks().0.iter().map(|&x| bf16::from_le_bytes(x).to_f32()).collect()
            };
            let got: Vec<f32> = if head < 4 { in_place.to_vec() } else { stored(head % 2, (head - 4) / 2) };
            let mut given = rig::widen(given);
            if let Some(bias) = &bias {
                given.iter_mut().zip(&bias[head * head_dim..]).for_each(|(x, &bias)| *x += f64::from(bias));
            }
            if head >= 6 {
                assert_eq!(got, Vec::from_iter(given.iter().map(|&x| bf16::from_f32(x as f32).to_f32())));
                continue;
            }
            if let Some([query, key]) = &head_norms {
                given = rig::exact_norm(&given, if head < 4 { query } else { key }, 0.05);
            }
            for (pair, frequency) in frequencies.iter().enumerate() {
                let (sin, cos) = f64::from(position as f32 * frequency).sin_cos();
                let (x, y) = (given[pair] * scale, given[pair + pairs] * scale);
                (given[pair], given[pair + pairs]) = (x * cos - y * sin, y * cos + x * sin);
            }
            for (index, (got, exact)) in got.into_iter().zip(given).enumerate() {
                assert_close(got, exact, BF16_ERROR * exact.abs() + 1e-6, (head_dim, position, head, index));
            }
        }
    }
}

#[test]
fn trailer_writes_with_no_chunks_write_what_the_host_would_and_touch_no_other_page() {
    needs_gpu!();
    let mut rng = SmallRng::seed_from_u64(2);
    for (head_dim, page_tokens) in [(16, 1), (32, 16), (80, 7), (128, 33)] {
        let mut model = Model::of("mistral", [8, 8, 3, 3, head_dim, 8], 3, Dtype::Bf16, None);
        model.capacity = Capacity { max_rows: 1, max_context: 6 * page_tokens, page_tokens, ..model.capacity };
        let mut rig = on_gpu(&model, EAGER);
        let write = |index: usize| TrailerWrite {
            pages: rig.page(index % 2, index / 2),
            rows: (page_tokens - index % page_tokens) as u32,
            tag: Tag(std::array::from_fn(|at| (16 * index + at) as u8)),
        };
        let mut batch =
            Batch { chunks: Vec::new(), trailer_writes: (0..11).map(write).collect(), weights: Default::default() };
        // These pages have left the window.
        batch.trailer_writes[..2].iter_mut().for_each(|write| write.pages[1] = PageId::SCRATCH);
        let mut expected = Vec::new();
        for (number, arena) in rig.arenas.iter().enumerate() {
            let (layout, mut bytes) = (arena.layout(), vec![0; arena.pages() * arena.layout().page_bytes()]);
            let all: Vec<_> = (0..arena.pages() as u32).map(|page| layout.page_span(PageId(page))).collect();
            rng.fill_bytes(&mut bytes);
            common::write(&**arena, &all, &bytes);
            for write in batch.trailer_writes.iter().filter(|write| write.pages[number] != PageId::SCRATCH) {
                let page = &mut bytes[layout.page_offset(write.pages[number])..][..layout.page_bytes()];
                for (index, tile) in page.chunks_mut(layout.tile_bytes()).enumerate() {
                    for half in tile[..layout.body_bytes()].chunks_mut(layout.body_bytes() / 2) {
                        half[write.rows as usize * 2 * head_dim..].fill(0);
                    }
                    let (layer, head) = (layout.layers[index / 3], FIRST_HEAD + index as u32 % 3);
                    trailer::write(tile, layout.body_bytes(), trailer::Label { tag: write.tag, layer, head });
                }
            }
            expected.push((all, bytes));
        }
        assert_eq!(rig.issue(&batch)(), []);
        for (arena, (all, expected)) in rig.arenas.iter().zip(expected) {
            assert!(common::read(&**arena, &all) == expected, "head size {head_dim}");
        }
    }
}

#[test]
fn the_layers_that_progress_names_can_be_read_and_pass_their_check_before_the_step_ends() {
    needs_gpu!();
    let model = Model::of("mistral", [8, 8, 1, 1, 32, 8], 19, Dtype::Bf16, None);
    let mut rig = on_gpu(&model.with_capacity(|it| it.max_context = 32), GRAPHS);
    // The second step replays graphs.
    for sequence in 0..2 {
        let write = TrailerWrite { pages: rig.page(sequence, 0), rows: 5, tag: Tag([sequence as u8; 16]) };
        let batch = Batch {
            chunks: vec![rig.rows(sequence, 0, 5)],
            trailer_writes: vec![write.clone()],
            weights: Default::default(),
        };
        let (arenas, (report, reports), (finish, result)) = (rig.arenas.clone(), mpsc::channel(), mpsc::channel());
        let check = move |below: u32| {
            let checked = arenas.iter().zip(&write.pages).try_for_each(|(arena, &page)| {
                let layout = arena.layout();
                let len = layout.layers.partition_point(|&layer| layer < below) * layout.layer_bytes();
                trailer::check(
                    layout,
                    write.tag,
                    0,
                    &common::read(&**arena, &[Span { offset: layout.page_offset(page), len }]),
                )
            });
            report.send((below, checked)).unwrap();
        };
        rig.backend.step(&batch, Box::new(check), Box::new(move |scored| finish.send(scored).unwrap()));
        assert_eq!(result.recv().unwrap(), Ok(Vec::new()));
        assert_eq!(reports.try_iter().collect::<Vec<_>>(), [3, 6, 9, 12, 15, 18, 19].map(|below| (below, Ok(()))));
    }
}
