//! Records an answer's progress in its request, so that another worker can resume it.

use crate::{Event, Finish, Request, Resume, TokenId};

impl Request {
    /// Records an event of the answer, and says whether to pass it on: a second `Started` is not passed on. After the
    /// first, any worker answers the request with a `Started` and the events that would have come next.
    pub fn follow(&mut self, event: &Event) -> bool {
        match (event, &mut self.resume) {
            (Event::Started(_), Some(_)) => return false,
            (Event::Started(started), None) => {
                self.resume = Some(Resume { output: Vec::new(), token_limit: started.token_limit });
                self.lineage = Some(started.lineage);
                self.prompt_scoring = None;
            }
            (Event::Token(token), Some(resume)) => resume.output.push(token.id),
            (Event::Switched(version), _) => self.lineage = Some(version.lineage),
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
