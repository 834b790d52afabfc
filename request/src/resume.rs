//! Keeping a request in step with its answer, so that another worker can go on from where one stopped.

use serde::{Deserialize, Serialize};

use crate::{Event, Finish, Request, TokenId};

/// Names the weights, tokenizer and numerics of a worker. Workers of one lineage give a request the same bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lineage(pub u64);

/// The part of an answer that its client has had.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resume {
    /// It is kept apart from the prompt, because penalties and token limits tell the two apart.
    pub output: Vec<TokenId>,
    /// The first worker's [`Started::token_limit`](crate::Started).
    pub token_limit: u32,
}

impl Request {
    /// Takes in an event of its answer, and says whether it is news. A second `Started` is not. From then on, any worker
    /// answers the request with a `Started` and the events that would have come next.
    pub fn follow(&mut self, event: &Event) -> bool {
        match (event, &mut self.resume) {
            (Event::Started(_), Some(_)) => return false,
            (Event::Started(started), None) => {
                self.resume = Some(Resume { output: Vec::new(), token_limit: started.token_limit });
                self.lineage = Some(started.lineage);
                self.prompt_scoring = None;
            }
            (Event::Token(token), Some(resume)) => resume.output.push(token.id),
            _ => {}
        }
        true
    }

    /// The tokens of the answer so far.
    pub fn output(&self) -> &[TokenId] {
        self.resume.as_ref().map_or(&[], |resume| &resume.output)
    }

    /// The prompt, and then the answer so far.
    pub fn tokens(&self) -> Vec<TokenId> {
        [&self.prompt, self.output()].concat()
    }

    /// How the answer ends, if it has all its tokens already.
    pub fn finish(&self) -> Option<Finish> {
        let Resume { output, token_limit } = self.resume.as_ref()?;
        let stop = output.last().filter(|id| self.stop.ids.contains(id)).map(|&id| Finish::Stop(id));
        stop.or((output.len() >= *token_limit as usize).then_some(Finish::Length))
    }
}
