//! Hyper-connections, against the reference's arithmetic on the same inputs.

use baton_batch::Input;
use baton_kernels::Backend;
use baton_kernels::reference::{inverse_rms, streams};
use baton_program::{BufferId, Op, ReadStreams, WriteStreams};

use crate::common::recurrent;
use crate::rig::{EAGER, assert_close, on_gpu};

const ROWS: usize = 3;

#[test]
fn every_read_and_write_of_the_streams_is_close_to_the_references() {
    needs_gpu!();
    // A stream has more groups of four values than a block has threads.
    let model = recurrent("glm5_next", [1056, 32, 1, 1, 32, 50], 2, [1, 1, 32, 32]);
    let (mut rig, program) = (on_gpu(&model, EAGER), &model.program);
    let vectors = program.load_vectors(&model).unwrap();
    // The last row of each buffer, after the first so many operations.
    let mut after = |count: usize| -> Vec<Vec<f32>> {
        // A step with no logits request would end where rows may be dropped.
        rig.backend
            .select_ops(&Vec::from_iter((0..count).filter(|&at| !matches!(program.ops[at], Op::KeepLogitsRows(_)))));
        rig.run(vec![rig.chunk(0, 0, Input::Known(model.tokens(ROWS, 0)), Vec::new())]);
        let last_row = |id: BufferId| rig.backend.read(id, ROWS).unwrap().split_off((ROWS - 1) * program.width(id));
        (0..program.buffers.len()).map(BufferId).map(last_row).collect()
    };
    let mut checked = 0;
    for (index, op) in program.ops.iter().enumerate() {
        let (mut exact, written) = match *op {
            Op::ReadStreams(ReadStreams { mixing, output, .. }) => {
                (after(index), [Some(output), mixing.map(|it| it.weights)])
            }
            Op::WriteStreams(WriteStreams { streams, .. }) => (after(index), [Some(streams), None]),
            _ => continue,
        };
        let before = exact.clone();
        if let Op::ReadStreams(op) = op {
            let all = &before[op.streams.0];
            let weights = op.mixing.map(|mixing| {
                streams::mix(&mixing, &vectors, inverse_rms(all, mixing.norm_epsilon), &mut exact[mixing.weights.0]);
                exact[mixing.weights.0].clone()
            });
            streams::read(all, weights.as_deref(), &mut exact[op.output.0]);
        } else if let Op::WriteStreams(op) = op {
            streams::write(&before[op.input.0], op.weights.map(|it| &before[it.0][..]), &mut exact[op.streams.0]);
        }
        let got = after(index + 1);
        for BufferId(id) in written.into_iter().flatten() {
            for (&got, &exact) in got[id].iter().zip(&exact[id]) {
                assert_close(got, exact.into(), 1e-4, op);
            }
        }
        checked += 1;
    }
    assert_eq!(checked, 10);
}
