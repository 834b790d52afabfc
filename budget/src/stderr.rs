//! Standard error for a process that serves. A thread does the writing, so nothing waits for whoever reads the log.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::{Condvar, Mutex, Once};
use std::time::Duration;

/// Past this, lines are dropped.
const MAX_QUEUED_BYTES: usize = 4 << 20;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

static QUEUE: Mutex<Queue> = Mutex::new(Queue { lines: VecDeque::new(), bytes: 0, dropped: 0 });
static CHANGED: Condvar = Condvar::new();

struct Queue {
    lines: VecDeque<Vec<u8>>,
    /// The bytes that are queued or are being written.
    bytes: usize,
    dropped: u64,
}

/// A writer that never blocks. Each write must be whole lines, which are queued or dropped together.
pub struct Stderr;

impl Write for Stderr {
    fn write(&mut self, lines: &[u8]) -> io::Result<usize> {
        static WRITER: Once = Once::new();
        WRITER.call_once(|| drop(std::thread::Builder::new().name("log".into()).spawn(write_queue)));
        let mut queue = QUEUE.lock().unwrap();
        if queue.bytes + lines.len() > MAX_QUEUED_BYTES {
            queue.dropped += 1;
        } else {
            queue.bytes += lines.len();
            queue.lines.push_back(lines.to_vec());
            CHANGED.notify_all();
        }
        Ok(lines.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// How many lines have been dropped.
pub fn dropped() -> u64 {
    QUEUE.lock().unwrap().dropped
}

/// Gives the queued lines a moment to be written. Call it before the process ends.
pub fn drain() {
    drop(CHANGED.wait_timeout_while(QUEUE.lock().unwrap(), FLUSH_TIMEOUT, |queue| queue.bytes > 0));
}

fn write_queue() {
    // Its own descriptor, so that it does not hold the lock of `io::stderr` while it waits.
    let mut file = io::stderr().as_fd().try_clone_to_owned().map(File::from);
    loop {
        let next = CHANGED.wait_while(QUEUE.lock().unwrap(), |queue| queue.lines.is_empty()).unwrap().lines.pop_front();
        let lines = next.expect("it is not empty");
        let _ = file.as_mut().map(|file| file.write_all(&lines));
        QUEUE.lock().unwrap().bytes -= lines.len();
        CHANGED.notify_all();
    }
}
