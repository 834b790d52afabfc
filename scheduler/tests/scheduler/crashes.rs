//! What can befall a whole node, and the bugs that can be planted to show that the checks would catch them.

use std::sync::Arc;

use baton_scheduler::{Command, Config, Event, Outcome, Report};
use baton_transfer::protocol::{RoomId, ToDecode, ToPrefill};

use crate::cluster::{Cluster, Lane, Work};
use crate::node::Node;

/// Each is planted at a scheduler's edge, where it has the effect that it would have inside.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Bug {
    /// A room's pages are released when it is given up, and not when its reads have drained.
    ReleaseOnTimeout,
    /// Decode runs as soon as it has sent `Release`.
    SkipIntact,
    /// Keys do not cover the salt.
    DropSalt,
    /// A page that stays where it is passes every check.
    SkipChecks,
}

impl Cluster {
    /// Restarts a node with nothing. What it had sent may still arrive, and then its peers find that their links broke.
    pub fn crash(&mut self, node: usize) {
        let config = self.nodes[node].config.clone();
        self.nodes[node] = Node::new(Config { boot: config.boot + 1, ..config });
        self.lanes.retain(|lane, _| !matches!(*lane, Lane::Rank(at, _) | Lane::Transfer(at, ..) if at == node));
        for ((opener, room), (peer, theirs)) in self.rooms.clone() {
            if opener == node {
                self.lanes.remove(&Lane::Room(opener, room, false));
                // The new node numbers its rooms from the start again, so the old one's messages need another lane.
                let mut last = self.lanes.remove(&Lane::Room(opener, room, true)).unwrap_or_default();
                last.push_back(Work::Deliver(peer, Event::FromDecode(theirs, ToPrefill::Cancel)));
                self.lanes.insert(Lane::Room(peer, RoomId(u64::MAX - theirs.0), false), last);
            } else if peer == node {
                self.lanes.remove(&Lane::Room(opener, room, true));
                let broke = Event::FromPrefill(room, ToDecode::Revoked("the link broke".into()));
                self.push(Lane::Room(opener, room, false), Work::Deliver(opener, broke));
            } else {
                continue;
            }
            self.rooms.remove(&(opener, room));
        }
        self.lanes.retain(|lane, _| !matches!(*lane, Lane::Room(at, ..) if at == node));
    }

    /// For [`Bug::ReleaseOnTimeout`]: the reads of `room` are reported now, and land later.
    pub fn abandon_reads(&mut self, node: usize, room: RoomId) {
        for (lane, works) in &mut self.lanes {
            if let (&Lane::Transfer(at, rank, id), Some(Work::Finish(order))) = (lane, works.front())
                && matches!(&order.command, Command::Read(read) if (at, read.room) == (node, room))
            {
                let report = Report::Finished(id, Outcome::Failed("it timed out".into()));
                *works = [Work::Deliver(node, Event::Rank(rank, report)), Work::Land(Arc::clone(order))].into();
            }
        }
    }
}
