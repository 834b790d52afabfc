//! Ends an answer. If it wants its routed experts, those are read from its pages first.

use std::collections::BTreeMap;

use baton_request::{Event, Finish, RoutedExperts};

use super::Scheduler;
use crate::ids::SeqId;
use crate::pending::Purpose;
use crate::{Action, Command, RequestId};

impl Scheduler {
    /// Forgets the answer `id`, and sends its last event.
    pub(super) fn finish(&mut self, id: SeqId, finish: Finish) {
        let answer = self.queue.get(id).and_then(|sequence| sequence.answer()).expect("it is an answer");
        let (request, routes) = (answer.id, self.config.routes.filter(|_| answer.wants_experts));
        // Only then are all the tokens that it has sent in its pages, and checked.
        match routes.zip(self.queue.running.get(&id).filter(|running| running.is_prompt_checked())) {
            Some((routes, running)) => {
                let (sequence, tiers) = (&running.sequence, &mut self.cache.tiers);
                let tokens = sequence.prompt_len.max(sequence.tokens.len() - 1);
                let blocks = tiers.blocks(&running.lease, 0..self.config.pages_for(tokens));
                let read = Command::Experts { pages: blocks.iter().map(|block| block[routes.group]).collect(), tokens };
                tiers.issue_on(&running.lease, read, Purpose::Experts(request, finish), &mut self.out);
            }
            None => self.out.push(Action::Output(request, Event::Finished(finish))),
        }
        self.remove(id);
    }

    /// The ranks have read the experts of an answer that has ended.
    pub(super) fn send_experts(&mut self, request: RequestId, by_layer: BTreeMap<u32, Vec<u16>>, finish: Finish) {
        let (layers, last) = (self.config.layers, by_layer.keys().last().copied());
        let top_k = self.config.routes.expect("they were read").top_k as u32;
        for (layer, ids) in by_layer {
            let experts = RoutedExperts { layer, layers, is_last: Some(layer) == last, top_k, ids };
            self.out.push(Action::Output(request, Event::Experts(Box::new(experts))));
        }
        self.out.push(Action::Output(request, Event::Finished(finish)));
    }
}
