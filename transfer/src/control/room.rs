//! Carries one room's messages over its stream.

use std::collections::HashMap;
use std::io;
use std::sync::Mutex;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::mpsc;

use crate::codec;
use crate::connections::Stream;
use crate::protocol::{RoomId, ToDecode, ToPrefill};

pub trait Message: Serialize + DeserializeOwned {
    fn ends_room(&self) -> bool;
}

impl Message for ToPrefill {
    fn ends_room(&self) -> bool {
        matches!(self, Self::Cancel)
    }
}

impl Message for ToDecode {
    fn ends_room(&self) -> bool {
        matches!(self, Self::Intact | Self::Revoked(_))
    }
}

/// The outgoing queue of each open room. The length of a room's prompt bounds its queue.
pub struct Rooms<M>(pub Mutex<HashMap<RoomId, mpsc::UnboundedSender<M>>>);

impl<M> Rooms<M> {
    pub fn open(&self, room: RoomId) -> mpsc::UnboundedReceiver<M> {
        let (sender, receiver) = mpsc::unbounded_channel();
        self.0.lock().unwrap().insert(room, sender);
        receiver
    }

    pub fn send(&self, room: RoomId, message: M) {
        if let Some(sender) = self.0.lock().unwrap().get(&room) {
            let _ = sender.send(message);
        }
    }

    pub fn close(&self, room: RoomId) {
        self.0.lock().unwrap().remove(&room);
    }
}

/// Runs a room until either side has sent a message that ends it.
pub async fn run<Out: Message, In: Message>(
    (mut send, mut receive): Stream,
    mut outgoing: mpsc::UnboundedReceiver<Out>,
    deliver: impl Fn(In),
) -> io::Result<()> {
    let writing = async {
        while let Some(message) = outgoing.recv().await {
            if send.write_all(&codec::encode(&message)).await.is_err() {
                // The reading half reports the cause. The peer's last message may still be waiting there.
                return std::future::pending().await;
            }
            if message.ends_room() {
                break;
            }
        }
        Ok(())
    };
    let reading = async {
        loop {
            let message: In = codec::read_async(&mut receive, codec::MAX_FRAME_BYTES).await?;
            let last = message.ends_room();
            deliver(message);
            if last {
                return Ok(());
            }
        }
    };
    tokio::select! {
        result = writing => result,
        result = reading => result,
    }
}
