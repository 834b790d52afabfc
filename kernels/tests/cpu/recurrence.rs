//! The gated delta rule gives the reference's logits and state pages, however it is run.

use baton_kernels::Backend;

use crate::common::{Rig, finished_states, keep_snapshots, recurrent_models};
use crate::passes::Text;
use crate::rig::{on_cpu, paths};

const TOKENS: usize = 75;

/// Runs the texts side by side. The first is in chunks of `sizes`, and the second in the same sizes backwards.
fn run(rig: &mut Rig<impl Backend>, texts: &[Text; 2], sizes: &[usize], stride: usize, case: &str) {
    let mut done = [0; 2];
    for (&forward, &backward) in sizes.iter().zip(sizes.iter().rev()) {
        let (mut chunks, mut expected) = (Vec::new(), Vec::new());
        for (sequence, size) in [forward, backward].into_iter().enumerate() {
            let (chunk, scored) =
                texts[sequence].chunk(rig, sequence, done[sequence]..done[sequence] + size, 1 + sequence);
            chunks.push(keep_snapshots(chunk, rig.model.capacity.page_tokens, stride));
            expected.extend(scored);
            done[sequence] += size;
        }
        assert!(rig.run(chunks) == expected, "{case}, up to {done:?}");
    }
    assert_eq!(done, [TOKENS; 2]);
}

#[test]
fn logits_and_states_do_not_depend_on_the_path_threads_page_size_chunking_or_snapshots() {
    // Threads, page size, pages between snapshots, and chunk sizes.
    let cases: [(usize, usize, usize, &[usize]); 5] = [
        (1, 16, 100, &[TOKENS]),
        (2, 16, 2, &[1, 1, 1, 13, 1, 37, 2, 19]),
        (3, 1, 9, &[2, 70, 3]),
        (2, 7, 1, &[7, 14, 6, 48]),
        (5, 64, 1, &[1; TOKENS]),
    ];
    for (name, model) in recurrent_models() {
        let texts = [0, 1].map(|seed| Text::new(&model, TOKENS, seed));
        for (threads, page_tokens, stride, sizes) in cases {
            let mut reference = Rig::reference(&model.clone().with_capacity(|it| it.page_tokens = page_tokens));
            run(&mut reference, &texts, sizes, stride, name);
            let expected = [0, 1].map(|sequence| finished_states(&mut reference, sequence, TOKENS, stride));
            for isa in paths() {
                let (mut rig, case) =
                    (on_cpu(&model, isa, threads, page_tokens), format!("{name}, {isa}, pages of {page_tokens}"));
                run(&mut rig, &texts, sizes, stride, &case);
                assert!(
                    [0, 1].map(|sequence| finished_states(&mut rig, sequence, TOKENS, stride)) == expected,
                    "{case}"
                );
            }
        }
    }
}
