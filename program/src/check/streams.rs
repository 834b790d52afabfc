//! Checks the operations of hyper-connections.

use super::{Checked, require};
use crate::Precision::Full;
use crate::{BufferId, Program, ReadStreams, STREAM_WEIGHTS, STREAMS, StreamMixing, WriteStreams};

impl ReadStreams {
    pub(super) fn check(&self, program: &Program) -> Checked {
        program.check_replicated(self.output, Full)?;
        check_buffers(program, self.streams, self.mixing.map(|mixing| mixing.weights), self.output)?;
        self.mixing.into_iter().try_for_each(|StreamMixing { biases, scales, iterations, .. }| {
            program.check_vector(biases, STREAM_WEIGHTS)?;
            program.check_vector(scales, 3)?;
            require(iterations > 0, || "it has no iterations".to_owned())
        })
    }
}

impl WriteStreams {
    pub(super) fn check(&self, program: &Program) -> Checked {
        check_buffers(program, self.streams, self.weights, self.input)
    }
}

/// `single` is as wide as one stream.
fn check_buffers(program: &Program, streams: BufferId, weights: Option<BufferId>, single: BufferId) -> Checked {
    program.check_precision(single, Full)?;
    program.check_replicated(streams, Full)?;
    program.check_buffer(streams, Full, STREAMS * program.width(single))?;
    weights.into_iter().try_for_each(|weights| {
        require(weights != streams && weights != single, || "the weights have no buffer of their own".to_owned())?;
        program.check_replicated(weights, Full)?;
        program.check_buffer(weights, Full, STREAM_WEIGHTS)
    })
}
