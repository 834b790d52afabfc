//! The 8-bit types of the KV cache: the bytes of their pages, and whole passes.

use baton_batch::{Batch, TrailerWrite};
use baton_hicache::{Tag, trailer};
use baton_kernels::Backend;
use baton_kernels::cuda::Cuda;
use baton_kernels::reference::quantize_block;
use baton_program::{Dtype, KvType, Op, SCALE_BLOCK};
use rand::SeedableRng;
use rand::rngs::SmallRng;
use serde_json::json;

use crate::common::{Model, Rig};
use crate::passes::score;
use crate::rig::{self, EAGER, GRAPHS, assert_close, bits, on_gpu};

const TYPES: [KvType; 2] = [KvType::Int8, KvType::Fp8E4m3];

fn with_type(mut model: Model, kv_type: KvType, tokens: usize) -> Model {
    model.program = model.program.with_kv_type(kv_type);
    model.with_capacity(|it| (it.max_rows, it.max_context) = (tokens, tokens))
}

/// Runs the selected stores on `rows` tokens, finishes their page, and gives its tiles in the first group.
fn finished_tiles(rig: &mut Rig<Cuda>, rows: usize) -> Vec<Vec<u8>> {
    let write = TrailerWrite { pages: rig.page(0, 0), rows: rows as u32, tag: Tag([7; 16]) };
    rig.issue(&Batch {
        chunks: vec![rig.rows(0, 0, rows)],
        trailer_writes: vec![write.clone()],
        weights: Default::default(),
    })();
    let (page, layout) = (rig.bytes(0, write.pages[0]), rig.layout(0));
    assert_eq!(trailer::check(layout, write.tag, 0, &page), Ok(()));
    page.chunks(layout.tile_bytes()).map(|tile| tile[..layout.body_bytes()].to_vec()).collect()
}

#[test]
fn a_finished_page_has_the_references_codes_and_scales_for_any_values_and_zeros_elsewhere() {
    needs_gpu!();
    let (mut rng, rows) = (SmallRng::seed_from_u64(1), 11);
    for (kv_type, head_dim) in TYPES.into_iter().flat_map(|kv_type| [(kv_type, 80), (kv_type, 64)]) {
        let mut model = with_type(Model::of("llama", [8, 8, 2, 2, head_dim, 8], 1, Dtype::Bf16, None), kv_type, 16);
        model.program.ropes[0].frequencies.fill(0.0);
        let mut qkv = rig::random(&mut rng, rows * 6 * head_dim);
        for (row, exponent) in qkv.chunks_mut(6 * head_dim).zip([0, -100, -45, -38, -9, 3, 60, 120, 127, 0, 0]) {
            row.iter_mut().for_each(|x| *x *= 2f32.powi(exponent));
        }
        // Only V gets these, since RoPE would spread them in K.
        let odd = [f32::NAN, -f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 0.0, -0.0];
        odd.into_iter().enumerate().for_each(|(index, x)| qkv[(9 * 6 + 4) * head_dim + 21 * index] = x);
        qkv[(10 * 6 + 5) * head_dim..].fill(0.0);
        let mut rig = on_gpu(&model, EAGER);
        rig.backend.write(rig.buffer("qkv"), &qkv).unwrap();
        rig.select(|op| matches!(op, Op::RopeStore { .. }));

        let blocks = head_dim.div_ceil(SCALE_BLOCK);
        for (head, tile) in finished_tiles(&mut rig, rows).into_iter().enumerate() {
            let mut expected = vec![0; tile.len()];
            for (token, half) in (0..rows).flat_map(|token| [(token, 0), (token, 1)]) {
                let values = &qkv[(6 * token + 2 + 2 * half + head) * head_dim..][..head_dim];
                for (block, values) in values.chunks(SCALE_BLOCK).enumerate() {
                    let ((scale, codes), len) = (quantize_block(kv_type, values), values.len());
                    expected[(16 * half + token) * head_dim + SCALE_BLOCK * block..][..len]
                        .copy_from_slice(&codes[..len]);
                    expected[32 * head_dim + (2 * token + half) * blocks + block] = scale;
                }
            }
            assert_eq!(tile, expected, "{kv_type}, head size {head_dim}");
        }
    }
}

/// The norm turns the latent into signs times its weights, which are far from a tie between codes and from a change of scale.
#[test]
fn a_finished_page_of_latents_has_the_references_codes_and_scales_and_zeros_elsewhere() {
    needs_gpu!();
    let (rank, width, rows) = (64, 96, 5);
    for kv_type in TYPES {
        let weights = Vec::from_iter((0..rank).map(|at| (1 + at % 7) as f32 * [1.0, 64.0][at / SCALE_BLOCK]));
        let model = Model::latent("deepseek_v3", [2, rank, 8, 32, 8], 1, Dtype::Bf16, json!({}))
            .with_tensor("model.layers.0.self_attn.kv_a_layernorm.weight", weights.clone());
        let mut model = with_type(model, kv_type, 16);
        for rope in &mut model.program.ropes {
            rope.frequencies.fill(0.0);
            rope.scale = 1.0;
        }
        let Some(Op::LatentStore(op)) = model.program.ops.iter().find(|op| matches!(op, Op::LatentStore(_))) else {
            panic!()
        };
        let (pitch, first) = (model.program.width(op.input), op.keys().next().unwrap().first);
        let mut input = rig::random(&mut SmallRng::seed_from_u64(2), rows * pitch);
        input.chunks_mut(pitch).flat_map(|row| &mut row[first..][..rank]).for_each(|x| *x = x.signum() * 1024.0);
        let mut rig = on_gpu(&model, EAGER);
        rig.backend.write(op.input, &input).unwrap();
        rig.select(|op| matches!(op, Op::LatentStore(_)));

        let tile = finished_tiles(&mut rig, rows).remove(0);
        let mut expected = vec![0; tile.len()];
        for (token, row) in input.chunks(pitch).enumerate() {
            let value = |(at, &x): (usize, &f32)| weights.get(at).map_or(x, |weight| weight * x.signum());
            let values = Vec::from_iter(row[first..][..width].iter().enumerate().map(value));
            for (block, values) in values.chunks(SCALE_BLOCK).enumerate() {
                let (scale, codes) = quantize_block(kv_type, values);
                expected[16 * width + token * width / SCALE_BLOCK + block] = scale;
                for (at, code) in (SCALE_BLOCK * block..).zip(codes) {
                    expected[(at / (width / 2) * 16 + token) * width / 2 + at % (width / 2)] = code;
                }
            }
        }
        assert_eq!(tile, expected, "{kv_type}");
    }
}

#[test]
fn a_pass_over_8_bit_kv_is_close_to_the_references_and_has_the_same_bits_in_any_chunks_with_graphs() {
    needs_gpu!();
    let models = [
        (Model::of("gemma3_text", [32, 40, 2, 1, 32, 50], 2, Dtype::Bf16, Some(21)), 40),
        // Its keys are in two splits.
        (Model::latent("deepseek_v3", [2, 64, 8, 32, 8], 1, Dtype::Bf16, json!({})), 140),
        (Model::latent("deepseek_v3", [3, 512, 8, 64, 8], 1, Dtype::Bf16, json!({})), 10),
        // It selects every token, so that rounding cannot change the selection.
        (Model::sparse([2, 64, 8, 32, 8], 2, [8, 24, 1]), 20),
    ];
    for (index, (model, len)) in models.into_iter().enumerate() {
        let tokens = model.tokens(len + 1, 1);
        let unquantized = score(&mut Rig::reference(&model), &tokens, len);
        for kv_type in TYPES {
            let (model, case) = (with_type(model.clone(), kv_type, len), (index, kv_type));
            let mut rig = on_gpu(&model, GRAPHS);
            let (whole, expected) = (score(&mut rig, &tokens, len), score(&mut Rig::reference(&model), &tokens, len));
            // A value that the two back ends compute a little differently may get the next code. So beyond what bf16 is
            // allowed, they may differ by as much as the type itself changes a logprob.
            let of_type = expected.iter().zip(&unquantized).map(|(x, y)| (x - y).abs()).fold(0.0, f32::max);
            whole
                .iter()
                .zip(expected)
                .for_each(|(&got, cpu)| assert_close(got, cpu.into(), 0.1 + f64::from(of_type), case));
            for (step, len) in [(1, 10), (13, len)] {
                rig.poison(|_| true);
                assert_eq!(
                    bits(&score(&mut rig, &tokens[..=len], step)),
                    bits(&whole[..len]),
                    "{case:?}, steps of {step}"
                );
            }
        }
    }
}
