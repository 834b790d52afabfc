//! Clients with a router's part: each follows its answer, and takes it to another node when it has to.

use baton_request::{AdmissionClass, Event as Output, Finish, Request};
use baton_scheduler::{Event, RequestId};

use crate::cluster::Cluster;

pub struct Client {
    asked: Request,
    /// As the next node would be given it.
    request: Request,
    /// Where it runs, until it has ended.
    pub node: Option<usize>,
    id: RequestId,
    /// How much of that node's output it has read.
    read: usize,
    pub heard: Vec<Output>,
    has_left: bool,
    /// Whether a page that it may have been reading went bad. That alone can spoil an answer.
    pub is_exposed: bool,
    /// Whether its node was paused at an update, and whether its node aborted every request.
    pub may_switch: bool,
    pub may_be_aborted: bool,
}

impl Client {
    pub fn new(cluster: &mut Cluster, request: Request, node: usize, prefill: Option<usize>) -> Self {
        let id = cluster.submit(node, &request, prefill);
        let (read, heard, has_left, is_exposed, may_switch, may_be_aborted) = Default::default();
        Self {
            asked: request.clone(),
            request,
            node: Some(node),
            id,
            read,
            heard,
            has_left,
            is_exposed,
            may_switch,
            may_be_aborted,
        }
    }

    /// Reads all but the last `lost` events that its node has sent.
    pub fn listen(&mut self, cluster: &Cluster, lost: usize) {
        let sent = &cluster.outputs[&self.id];
        while self.node.is_some() && self.read + lost < sent.len() {
            let event = &sent[self.read];
            self.heard.extend(self.request.follow(event).then(|| event.clone()));
            self.node.take_if(|_| matches!(event, Output::Finished(_)));
            self.read += 1;
        }
    }

    pub fn leave(&mut self, cluster: &mut Cluster) {
        self.listen(cluster, 0);
        self.has_left = true;
        self.node.take().into_iter().for_each(|node| cluster.handle(node, Event::Abort(self.id)));
    }

    /// Goes on at `node`, with whatever the old one sent last lost. Says whether that was in the middle of the answer.
    pub fn move_to(&mut self, cluster: &mut Cluster, lost: usize, node: usize, prefill: Option<usize>) -> bool {
        self.listen(cluster, lost);
        let Some(old) = self.node.take() else { return false };
        let old_id = self.id;
        self.request.admission = AdmissionClass::Failover;
        match self.request.finish() {
            Some(finish) => self.heard.push(Output::Finished(finish)),
            // The node no longer has the weights that began the answer.
            None if cluster.nodes[node].scheduler.check(&self.request).is_err() => self.has_left = true,
            None => (self.id, self.node, self.read) = (cluster.submit(node, &self.request, prefill), Some(node), 0),
        }
        cluster.handle(old, Event::Abort(old_id));
        self.node.is_some() && !self.request.output().is_empty()
    }

    pub fn assert_answered(&self) {
        let has_switched = self.heard.iter().any(|event| matches!(event, Output::Switched(_)));
        assert!(self.may_switch || !has_switched, "an answer mixes two versions unasked");
        let is_aborted = self.may_be_aborted && self.heard.last() == Some(&Output::Finished(Finish::Abort));
        if self.is_exposed {
            assert!(self.has_left || matches!(self.heard.last(), Some(Output::Finished(_))), "it did not finish");
        } else {
            crate::model::assert_answer(&self.heard, &self.asked, self.has_left || is_aborted);
        }
    }
}
