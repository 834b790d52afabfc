//! Whole forward passes give the reference's bits, however they are run.

use std::ops::Range;

use baton_batch::{AdapterId, Batch, Chunk, Input, LogitsRequest, NextToken, TrailerWrite};
use baton_hicache::{PageId, Tag, trailer};
use baton_kernels::Backend;
use baton_kernels::reference::Reference;
use baton_program::Dtype;
use baton_request::Scored;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::common::{Model, Rig, SEQUENCES};
use crate::rig::{on_cpu, paths};
use crate::sampling::UNFILTERED;

const SMALL: [usize; 6] = [32, 24, 3, 1, 32, 40];
/// Its heads are of a size whose keys and values a path may widen once for many queries.
const WIDE: [usize; 6] = [32, 24, 3, 1, 64, 40];

/// A sequence, and what the reference makes of each of its rows.
pub struct Text {
    tokens: Vec<u32>,
    adapter: Option<AdapterId>,
    pub expected: Vec<Scored>,
}

pub fn logits_request(row: usize) -> LogitsRequest {
    LogitsRequest { row: row as u32, next_token: NextToken::Sampled(UNFILTERED), logprobs: Some(128), token_ids: None }
}

impl Text {
    pub fn new(model: &Model, len: usize, seed: u64) -> Self {
        Self::of(model, model.tokens(len, seed))
    }

    fn of(model: &Model, tokens: Vec<u32>) -> Self {
        Self::on(&mut Rig::reference(model), tokens, None)
    }

    /// `reference` must have the adapter, if there is one.
    pub fn on(reference: &mut Rig<Reference>, tokens: Vec<u32>, adapter: Option<AdapterId>) -> Self {
        let chunk =
            reference.chunk(0, 0, Input::Known(tokens.clone()), (0..tokens.len()).map(logits_request).collect());
        let expected = reference.run(vec![Chunk { adapter, ..chunk }]);
        assert!(expected.iter().flat_map(|scored| &scored.top).all(|top| top.logprob > -1e4), "a logit is not finite");
        Self { tokens, adapter, expected }
    }

    /// The chunk of `rows` that asks for logits at every `stride`th position, and what it should yield.
    pub fn chunk(
        &self,
        rig: &Rig<impl Backend>,
        sequence: usize,
        rows: Range<usize>,
        stride: usize,
    ) -> (Chunk, Vec<Scored>) {
        let wanted = rows.clone().filter(|position| position.is_multiple_of(stride));
        let logits_requests = wanted.clone().map(|position| logits_request(position - rows.start)).collect();
        let chunk = rig.chunk(sequence, rows.start, Input::Known(self.tokens[rows].to_vec()), logits_requests);
        (Chunk { adapter: self.adapter, ..chunk }, wanted.map(|position| self.expected[position].clone()).collect())
    }

    /// Runs the text alone, in chunks of `sizes` in turn.
    pub fn check(&self, rig: &mut Rig<impl Backend>, sizes: impl IntoIterator<Item = usize>, case: &str) {
        let (mut start, mut sizes) = (0, sizes.into_iter());
        while start < self.tokens.len() {
            let rows = start..self.tokens.len().min(start + sizes.next().unwrap_or(1));
            let (chunk, expected) = self.chunk(rig, 0, rows.clone(), 1);
            assert!(rig.run(vec![chunk]) == expected, "rows {rows:?} differ: {case}");
            start = rows.end;
        }
    }
}

#[test]
fn every_path_gives_the_bits_of_the_reference_for_any_shape_and_tile() {
    let cases = [
        ([64, 96, 9, 3, 64, 100], Dtype::Bf16),
        ([50, 37, 2, 2, 80, 33], Dtype::F16),
        ([17, 130, 7, 1, 32, 203], Dtype::F32),
        ([72, 8, 4, 2, 96, 64], Dtype::Bf16),
        ([33, 49, 1, 1, 256, 17], Dtype::F16),
        ([16, 16, 2, 1, 512, 9], Dtype::Bf16),
        ([24, 16, 13, 1, 34, 2], Dtype::Bf16),
        ([20, 1500, 3, 3, 100, 5], Dtype::Bf16),
    ];
    for (sizes, dtype) in cases {
        let model = Model::new(sizes, dtype, None);
        let text = Text::new(&model, 150, 0);
        for isa in paths() {
            text.check(&mut on_cpu(&model, isa, 2, 16), (1..=13).chain([59]), &format!("{sizes:?} on {isa}"));
        }
    }
}

#[test]
fn bits_do_not_depend_on_threads_page_size_or_chunking_with_or_without_a_window() {
    let models = [None, Some(1), Some(21), Some(300)].into_iter().flat_map(|window| [(SMALL, window), (WIDE, window)]);
    for (shape, window) in models.chain([([32, 24, 2, 2, 192, 40], Some(270))]) {
        let model = Model::new(shape, Dtype::Bf16, window);
        let text = Text::new(&model, 530, 0);
        let cases: [(usize, usize, &[usize]); 6] = [
            (1, 16, &[530]),
            (2, 16, &[250, 3, 7, 245]),
            (3, 1, &[255, 2, 270]),
            (2, 7, &[100, 411]),
            (5, 24, &[511, 2, 5]),
            (1, 512, &[257, 250]),
        ];
        for (isa, (threads, page, sizes)) in paths().into_iter().flat_map(|isa| cases.map(|case| (isa, case))) {
            let case = format!("{isa}, {shape:?}, window {window:?}, {threads} threads, pages of {page}");
            text.check(&mut on_cpu(&model, isa, threads, page), sizes.iter().copied(), &case);
        }
    }
}

#[test]
fn bits_do_not_depend_on_batch_mates_or_on_which_rows_want_logits() {
    let model = Model::new(WIDE, Dtype::Bf16, Some(40));
    let texts: Vec<_> = (0..SEQUENCES).map(|sequence| Text::new(&model, 280, sequence as u64)).collect();
    for isa in paths() {
        let (mut rig, mut rng, mut done) = (on_cpu(&model, isa, 2, 16), SmallRng::seed_from_u64(2), [0; SEQUENCES]);
        while done.iter().any(|&done| done < 280) {
            let (mut chunks, mut expected) = (Vec::new(), Vec::new());
            for (sequence, done) in done.iter_mut().enumerate() {
                let end = (*done + [0, 1, 1, 5, 90][rng.random_range(0..5)]).min(280);
                if end > *done {
                    let (chunk, scored) =
                        texts[sequence].chunk(&rig, sequence, *done..end, [1, 3, 50][rng.random_range(0..3)]);
                    chunks.push(chunk);
                    expected.extend(scored);
                }
                *done = end;
            }
            assert!(rig.run(chunks) == expected, "{isa} at {done:?}");
        }
    }
}

#[test]
fn pages_before_the_window_are_never_used() {
    let model = Model::new(SMALL, Dtype::Bf16, Some(20));
    let text = Text::new(&model, 80, 0);
    for (isa, page_tokens) in paths().into_iter().flat_map(|isa| [(isa, 16), (isa, 3)]) {
        let mut rig = on_cpu(&model, isa, 2, page_tokens);
        for rows in [0..35, 35..36, 36..67, 67..80] {
            let (chunk, expected) = text.chunk(&rig, 0, rows.clone(), 1);
            assert_eq!(chunk.pages[1][0] == PageId::SCRATCH, rows.start > 0);
            assert!(rig.run(vec![chunk]) == expected, "{isa}, pages of {page_tokens}, rows {rows:?}");
        }
    }
}

#[test]
fn a_trailer_write_leaves_the_scratch_page_alone() {
    let mut rig = on_cpu(&Model::new(SMALL, Dtype::Bf16, Some(20)), *paths().last().unwrap(), 2, 16);
    let write = |index| TrailerWrite {
        pages: [rig.page(0, index)[0], PageId::SCRATCH].into_iter().collect(),
        rows: 1,
        tag: Tag([1; 16]),
    };
    let trailer_writes = (0..20).map(write).collect();
    rig.issue(&Batch { chunks: Vec::new(), trailer_writes, weights: Default::default() })();
    assert!(rig.bytes(1, PageId::SCRATCH).iter().all(|&byte| byte == 0xff));
}

#[test]
fn more_logits_requests_than_one_slab_holds_are_all_served() {
    let model = Model::new([4, 8, 1, 1, 32, 200_003], Dtype::Bf16, None);
    let isa = *paths().last().unwrap();
    Text::new(&model, 17, 0).check(&mut on_cpu(&model, isa, 2, 16), [17], "a large vocabulary");
}

#[test]
fn a_sampled_input_is_the_token_that_the_step_before_sampled() {
    let model = Model::new(SMALL, Dtype::Bf16, None);
    let mut rig = on_cpu(&model, *paths().last().unwrap(), 1, 16);
    let prompts = [model.tokens(5, 1), model.tokens(5, 2)];
    let first =
        rig.run([0, 1].map(|at| rig.chunk(at, 0, Input::Known(prompts[at].clone()), vec![logits_request(4)])).into());
    assert_ne!(first[0].id, first[1].id);
    let second = rig
        .run([1, 0].map(|at| rig.chunk(at, 5, Input::SampledBy { index: at as u32 }, vec![logits_request(0)])).into());
    for (at, scored) in [1, 0].into_iter().zip(second) {
        assert_eq!(scored, Text::of(&model, [&prompts[at][..], &[first[at].id]].concat()).expected[5]);
    }
}

/// Writes the trailers of a full page and of a partial one, checks them, and returns the pages' bytes.
fn finished_pages(mut rig: Rig<impl Backend>, text: &Text) -> Vec<Vec<u8>> {
    let write = |(index, rows)| TrailerWrite { pages: rig.page(0, index), rows, tag: Tag([rows as u8; 16]) };
    let (writes, (chunk, _)) = ([(0, 16), (1, 5)].map(write), text.chunk(&rig, 0, 0..21, 100));
    rig.issue(&Batch { chunks: vec![chunk], trailer_writes: writes[..1].to_vec(), weights: Default::default() })();
    let alone =
        rig.start(&Batch { chunks: Vec::new(), trailer_writes: writes[1..].to_vec(), weights: Default::default() })();
    assert_eq!(alone, (Ok(Vec::new()), vec![1, 2]));
    let mut pages = Vec::new();
    for (write, group) in writes.iter().flat_map(|write| (0..2).map(move |group| (write, group))) {
        let (layout, page) = (rig.layout(group), rig.bytes(group, write.pages[group]));
        assert_eq!(trailer::check(layout, write.tag, 0, &page), Ok(()));
        for tile in page.chunks(layout.tile_bytes()) {
            let zeros = tile[..layout.body_bytes()].chunks(2).filter(|value| value == &[0, 0]).count();
            assert_eq!(zeros, 2 * (16 - write.rows as usize) * layout.head_dim);
        }
        pages.push(page);
    }
    let (chunk, expected) = text.chunk(&rig, 0, 21..30, 1);
    assert!(rig.run(vec![chunk]) == expected, "a trailer spoiled a row on {}", rig.backend.describe());
    pages
}

#[test]
fn finished_pages_check_out_hold_zeros_past_their_rows_and_are_the_references_on_every_path() {
    let model = Model::plain([32, 24, 4, 2, 32, 40]);
    let text = Text::new(&model, 30, 0);
    let expected = finished_pages(Rig::reference(&model), &text);
    for isa in paths() {
        assert!(finished_pages(on_cpu(&model, isa, 2, 16), &text) == expected, "{isa}");
    }
}
