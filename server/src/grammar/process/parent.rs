//! The worker's end of a grammar's process: it gives the process its turns, and counts its time and memory.

use std::io;
use std::os::fd::OwnedFd;
use std::process::Stdio;
use std::time::Duration;

use baton_budget::{Hold, Lane, MemoryPool, Share};
use baton_request::{Failure, ModelCard};
use tokio::process::Command;

use super::VARIABLE;
use super::socket::Socket;
use super::step::{Masks, Step};
use super::wire::{Report, Status};
use crate::grammar::MAX_MEMORY_BYTES;

/// A process stays in its first lane until it has used `SHORT_TIME`, plus `SHORT_TIME_PER_JOB` for each job.
const SHORT_TIME: Duration = Duration::from_millis(20);
const SHORT_TIME_PER_JOB: Duration = Duration::from_millis(2);
/// An answer whose masks have taken less than this on average is in the quick lane.
const QUICK_TIME_PER_JOB: Duration = Duration::from_micros(250);

/// A handle on a grammar's process. Dropping it ends the process.
pub struct GrammarProcess {
    socket: Socket,
    share: Share,
    first_lane: Lane,
    memory: Hold,
    /// The memory that it has taken since it was forked, and the part that it took for earlier clients.
    memory_bytes: usize,
    inherited_bytes: usize,
    /// Its time and jobs for this client.
    used: Duration,
    jobs: u32,
    longest_job: Duration,
}

/// A reply, or why the grammar is refused.
type Outcome = Result<Vec<u8>, String>;

impl GrammarProcess {
    /// Starts the root process, and waits until it has loaded the vocabulary.
    pub async fn start(
        program: std::process::Command,
        card: &ModelCard,
        share: Share,
    ) -> Result<Result<Self, String>, Failure> {
        let (mut root, socket) = Self::pair(share, Lane::Long).map_err(lost)?;
        let mut command = Command::from(program);
        command.args(std::env::args_os().skip(1)).env(VARIABLE, "1");
        command.stdin(socket).stdout(Stdio::null()).stderr(Stdio::null());
        // SAFETY: the closure only makes async-signal-safe calls.
        unsafe {
            // A terminal or a service manager signals every process, and the worker needs these to finish its answers.
            command.pre_exec(|| {
                for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP] {
                    libc::signal(signal, libc::SIG_IGN);
                }
                Ok(())
            });
        }
        command.spawn().map_err(lost)?;
        drop(command);
        let job = frame(&serde_json::to_vec(card).expect("a card is plain data"));
        let (report, reply) = root.socket.exchange(&job).await.map_err(lost)?;
        Ok(outcome(&report, reply).map(|_| root))
    }

    /// Forks a child that works for the client of `share`. This process must have finished its one job.
    pub async fn fork(&self, share: Share, first_lane: Lane) -> Result<Self, Failure> {
        let _turn = share.turn(first_lane).await;
        let (mut child, socket) = Self::pair(share, first_lane).map_err(lost)?;
        self.socket.pass(socket).await.map_err(lost)?;
        child.socket.exchange(&[]).await.map_err(lost)?;
        Ok(child)
    }

    fn pair(share: Share, first_lane: Lane) -> io::Result<(Self, OwnedFd)> {
        let ((socket, theirs), memory) = (Socket::pair()?, share.hold(MemoryPool::Grammars));
        let (memory_bytes, inherited_bytes, used, longest_job) = Default::default();
        Ok((
            Self { socket, share, first_lane, memory, memory_bytes, inherited_bytes, used, jobs: 0, longest_job },
            theirs,
        ))
    }

    /// Stops counting its memory and its time so far against its client.
    pub fn release(&mut self) {
        self.memory.shrink(self.memory.bytes());
        (self.inherited_bytes, self.used, self.jobs) = (self.memory_bytes, Duration::ZERO, 0);
    }

    /// Makes a process that has been released work for the client of `share`.
    pub fn assign(&mut self, share: Share) {
        (self.memory, self.share) = (share.hold(MemoryPool::Grammars), share);
    }

    /// Whether this process, which must be idle, has been killed.
    pub fn has_ended(&self) -> bool {
        self.socket.is_closed()
    }

    pub fn memory_bytes(&self) -> usize {
        self.memory_bytes
    }

    pub fn longest_job(&self) -> Duration {
        self.longest_job
    }

    /// Runs `step` in an answer's process, as [`work`](Self::work) does.
    pub async fn step(&mut self, step: &Step, limit: Duration) -> Result<Result<Masks, String>, Failure> {
        Ok(self.work(&step.encode(), limit).await?.map(|reply| Masks::decode(&reply)))
    }

    /// Runs `job` in the process, within `limit` of processor time. Waiting does not count. Drop the process after any
    /// error.
    pub async fn work(&mut self, job: &[u8], limit: Duration) -> Result<Outcome, Failure> {
        let (mut message, before) = (frame(job), self.used);
        let mut is_quick = self.used < QUICK_TIME_PER_JOB * self.jobs;
        self.jobs += 1;
        loop {
            let is_short = self.used < SHORT_TIME + SHORT_TIME_PER_JOB * self.jobs;
            let usual_lane = if is_short { self.first_lane } else { Lane::Long };
            // Only a job's first slice can be quick.
            let _turn = self.share.turn(if std::mem::take(&mut is_quick) { Lane::Quick } else { usual_lane }).await;
            let (report, reply) = self.socket.exchange(&message).await.map_err(lost)?;
            let (time, bytes) = (Duration::from_micros(report.micros.into()), (report.kibibytes as usize) << 10);
            if bytes > MAX_MEMORY_BYTES {
                return Ok(Err(format!("it is too complex: the limit is {} MiB of memory", MAX_MEMORY_BYTES >> 20)));
            }
            (self.used, self.longest_job, self.memory_bytes) = (before + time, self.longest_job.max(time), bytes);
            self.memory.resize(bytes.saturating_sub(self.inherited_bytes))?;
            match report.status {
                Status::Paused if time > limit => {
                    return Ok(Err(format!("it is too complex: the limit is {limit:?} of processor time")));
                }
                Status::Paused => message = vec![0],
                _ => return Ok(outcome(&report, reply)),
            }
        }
    }
}

fn frame(job: &[u8]) -> Vec<u8> {
    [&job.len().to_ne_bytes(), job].concat()
}

fn outcome(report: &Report, reply: Vec<u8>) -> Outcome {
    if report.status == Status::Done { Ok(reply) } else { Err(String::from_utf8_lossy(&reply).into_owned()) }
}

fn lost(error: io::Error) -> Failure {
    Failure::Unavailable(format!("a grammar's process has ended, or could not start: {error}"))
}
