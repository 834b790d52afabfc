//! NCCL's communicators, as Unix sockets between ranks, which may be threads or processes of one machine.
//!
//! Before any data moves, the ranks of an operation tell each other what they called. So a send waits for its receive,
//! however small it is, and a disagreement fails every rank where NCCL would hang or mix up data.

use std::cmp::Ordering;
use std::collections::HashSet;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use half::bf16;

use crate::fault::{Fault, Result, ensure, fault};
use crate::memory::Memory;

/// NCCL waits for ever for a rank that has died, or that never comes. The emulator gives up after this long.
const FOR_EVER: Duration = Duration::from_secs(60);

/// NCCL's algorithm for a collective depends on its size. Here there is one for each side of this.
const LARGE_BYTES: usize = 8 << 10;

/// One rank's end of a communicator.
pub struct Communicator {
    pub rank: usize,
    /// The sockets, by rank. Each call that can still run holds them too.
    links: Arc<[Option<UnixStream>]>,
    /// How many captured calls involved each rank.
    captured: Vec<u64>,
    used: HashSet<(Operation, bool)>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Operation {
    AllGather,
    /// A sum of u32 or of bf16.
    Sum,
    SendTo(usize),
    ReceiveFrom(usize),
}

/// What a call moves to or from each rank.
#[derive(Clone, Copy)]
pub struct Payload {
    pub count: usize,
    pub data_type: &'static str,
    pub bytes: usize,
    pub from: u64,
    pub to: u64,
}

/// A call, as a stream or a graph holds it.
pub struct Call {
    rank: usize,
    links: Arc<[Option<UnixStream>]>,
    operation: Operation,
    payload: Payload,
    /// The other ranks in the call, in order, each with the description of the call that both must give.
    terms: Vec<(usize, String)>,
}

/// Sends a line and reads one. It reads a byte at a time, since data may follow the line.
fn swap_lines(mut link: &UnixStream, line: &str) -> io::Result<String> {
    link.write_all(format!("{line}\n").as_bytes())?;
    BufReader::with_capacity(1, link).lines().next().unwrap_or_else(|| Err(io::ErrorKind::UnexpectedEof.into()))
}

fn retry_until_timeout<T>(mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let start = Instant::now();
    loop {
        match attempt() {
            Err(_) if start.elapsed() < FOR_EVER => sleep(Duration::from_millis(2)),
            result => return result,
        }
    }
}

impl Communicator {
    /// Returns once every rank has called it with this `id`.
    pub fn connect(id: &str, ranks: usize, rank: usize, gpu: usize) -> Result<Self> {
        let address = |rank| SocketAddr::from_abstract_name(format!("{id}-{rank}"));
        let meet = || -> io::Result<Vec<_>> {
            let listener = UnixListener::bind_addr(&address(rank)?)?;
            listener.set_nonblocking(true)?;
            let greet = |peer| {
                let link = if peer < rank {
                    retry_until_timeout(|| UnixStream::connect_addr(&address(peer)?))?
                } else {
                    retry_until_timeout(|| listener.accept())?.0
                };
                Ok((swap_lines(&link, &format!("{rank} {ranks} {gpu}"))?, link))
            };
            (0..ranks).filter(|&peer| peer != rank).map(greet).collect()
        };
        let mut links = Vec::from_iter((0..ranks).map(|_| None));
        let mut gpus = HashSet::from([gpu]);
        for (greeting, link) in meet().map_err(|error| fault!(IllegalState, "the ranks did not meet: {error}"))? {
            let numbers: Vec<usize> = greeting.split(' ').flat_map(str::parse).collect();
            let [peer, its_ranks, its_gpu] = numbers[..] else { panic!("a greeting is three numbers: {greeting}") };
            ensure!(its_ranks == ranks, IllegalState, "rank {peer} counts {its_ranks} ranks, and rank {rank} {ranks}");
            ensure!(gpus.insert(its_gpu), IllegalState, "two ranks are on GPU {its_gpu}");
            links[peer] = Some(link);
        }
        Ok(Self { rank, links: links.into(), captured: vec![0; ranks], used: HashSet::new() })
    }

    pub fn ranks(&self) -> usize {
        self.links.len()
    }

    /// Whether a graph or a stream holds one of its calls.
    pub fn is_held(&self) -> bool {
        Arc::strong_count(&self.links) > 1
    }

    /// Records a use of `operation`, and returns whether it is the first of its algorithm.
    pub fn is_first(&mut self, operation: Operation, payload: Payload) -> bool {
        let is_collective = matches!(operation, Operation::AllGather | Operation::Sum);
        self.used.insert((operation, is_collective && payload.bytes >= LARGE_BYTES))
    }

    pub fn call(&mut self, operation: Operation, payload: Payload, is_captured: bool) -> Result<Call> {
        let (rank, ranks) = (self.rank, self.ranks());
        let others = (0..ranks).filter(|&peer| peer != rank).collect();
        let (name, peers) = match operation {
            Operation::AllGather => ("an all-gather".to_owned(), others),
            Operation::Sum => ("a sum".to_owned(), others),
            Operation::SendTo(peer) => (format!("a send from {rank} to {peer}"), vec![peer]),
            Operation::ReceiveFrom(peer) => (format!("a send from {peer} to {rank}"), vec![peer]),
        };
        let mut terms = Vec::new();
        for peer in peers {
            ensure!(peer < ranks && peer != rank, InvalidValue, "rank {rank} of {ranks} has no peer {peer}");
            // Ranks must replay the graphs that they captured together.
            self.captured[peer] += u64::from(is_captured);
            let how = if is_captured { format!("captured call {}", self.captured[peer]) } else { "direct".to_owned() };
            terms.push((peer, format!("{name} of {} {} ({how})", payload.count, payload.data_type)));
        }
        Ok(Call { rank, links: self.links.clone(), operation, payload, terms })
    }
}

impl Call {
    pub fn run(&self, memory: &mut Memory) -> Result {
        let answers: Vec<_> = self.terms.iter().map(|(peer, ours)| swap_lines(self.link(*peer), ours)).collect();
        for ((peer, ours), theirs) in self.terms.iter().zip(answers) {
            let theirs = theirs.map_err(|_| gone(*peer))?;
            ensure!(theirs == *ours, LaunchFailed, "rank {} is in {ours}, and rank {peer} in {theirs}", self.rank);
        }
        let Payload { bytes, from, to, .. } = self.payload;
        let result = match self.operation {
            Operation::SendTo(peer) => return self.send(peer, memory.bytes(from, bytes)?),
            Operation::ReceiveFrom(peer) => self.receive(peer)?,
            Operation::AllGather => self.swap_with_all(memory.bytes(from, bytes)?)?.concat(),
            Operation::Sum if self.payload.data_type == "bf16" => {
                sum_of_bf16(&self.swap_with_all(memory.bytes(from, bytes)?)?)
            }
            Operation::Sum => {
                let all = self.swap_with_all(memory.bytes(from, bytes)?)?;
                let words = |at: usize| all.iter().map(move |bytes| u32::from_le_bytes(bytes.as_chunks().0[at]));
                (0..bytes / 4).flat_map(|at| words(at).fold(0, u32::wrapping_add).to_le_bytes()).collect()
            }
        };
        memory.bytes_mut(to, result.len()).map(|to| to.copy_from_slice(&result))
    }

    fn link(&self, peer: usize) -> &UnixStream {
        self.links[peer].as_ref().expect("a peer has a link")
    }

    fn send(&self, peer: usize, bytes: &[u8]) -> Result {
        self.link(peer).write_all(bytes).map_err(|_| gone(peer))
    }

    fn receive(&self, peer: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.payload.bytes];
        self.link(peer).read_exact(&mut bytes).map_err(|_| gone(peer))?;
        Ok(bytes)
    }

    /// Gathers every rank's bytes. All ranks take their pairs in one order, and the lower rank of a pair sends first.
    fn swap_with_all(&self, own: &[u8]) -> Result<Vec<Vec<u8>>> {
        let swap = |peer: usize| match self.rank.cmp(&peer) {
            Ordering::Less => self.send(peer, own).and_then(|()| self.receive(peer)),
            Ordering::Equal => Ok(own.to_vec()),
            Ordering::Greater => self.receive(peer).and_then(|theirs| self.send(peer, own).map(|()| theirs)),
        };
        (0..self.links.len()).map(swap).collect()
    }
}

/// As round a ring, a sum starts at a rank that depends on its place, and is rounded at each rank.
fn sum_of_bf16(all: &[Vec<u8>]) -> Vec<u8> {
    let count = all[0].len() / 2;
    let sum = |at: usize| {
        let ring = all.iter().cycle().skip(at * all.len() / count).take(all.len());
        ring.map(|bytes| bf16::from_le_bytes(bytes.as_chunks().0[at])).fold(bf16::ZERO, |sum, term| sum + term)
    };
    (0..count).flat_map(|at| sum(at).to_le_bytes()).collect()
}

fn gone(peer: usize) -> Fault {
    sleep(FOR_EVER);
    fault!(LaunchFailed, "rank {peer} is gone, and NCCL would wait for it for ever")
}
