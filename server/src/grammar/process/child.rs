//! The main function of the grammars' processes.

use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use baton_budget::release_free_memory;

use super::heap::in_huge_pages;
use super::meter::{Meter, processor_micros, serve_unmetered, taken_bytes};
use super::step::{Masks, Step};
use super::wire::from_words;
use super::{VARIABLE, wire};
use crate::grammar::MAX_MEMORY_BYTES;
use crate::grammar::compiler::Compiler;
use crate::grammar::matcher::Matcher;

/// A draft gets no further token once it has taken this much processor time.
const MAX_DRAFT_MICROS: u64 = 1000;
/// Releasing free memory splits the root's huge pages, so a small grammar keeps its own.
const MAX_UNRELEASED_BYTES: u64 = 2 << 20;
/// llguidance recurses through a schema's references. This is address space, and the limit on memory is met first.
const STACK_BYTES: usize = 4 * MAX_MEMORY_BYTES;

/// If a worker has started this process for its grammars, serves them and never returns. Call it before any thread starts.
pub fn serve_grammars_if_asked() {
    if std::env::var_os(VARIABLE).is_none() {
        return;
    }
    // SAFETY: neither call takes a pointer. Together they have the kernel reap every descendant.
    unsafe {
        libc::signal(libc::SIGCHLD, libc::SIG_IGN);
        libc::prctl(libc::PR_SET_CHILD_SUBREAPER, 1 as libc::c_ulong);
    }
    // An error is a closed socket or a refusal that has been sent.
    if let Ok((root, compiler)) = load_vocabulary() {
        let thread = std::thread::Builder::new().name("grammar".into()).stack_size(STACK_BYTES);
        let _ = thread.spawn(move || std::process::exit(serve(root, &compiler).is_err().into())).map(|it| it.join());
    }
    std::process::exit(1);
}

fn load_vocabulary() -> io::Result<(UnixStream, Compiler)> {
    let mut root = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    // SAFETY: nothing else uses standard input. A descendant that kept it open would hide the end of the root.
    unsafe { libc::dup2(libc::STDOUT_FILENO, libc::STDIN_FILENO) };
    let compiler = serve_unmetered(&mut root, |card| {
        in_huge_pages(|| Compiler::new(serde_json::from_slice(&card).map_err(|error| error.to_string())?))
    })?;
    Ok((root, compiler))
}

/// Each generation goes on from where its parent forked it. Nothing large is dropped at the end, because freeing what a
/// fork has inherited copies every page of it.
fn serve(root: UnixStream, compiler: &Compiler) -> io::Result<()> {
    let mut grammar = Meter::new(fork_on_request(root)?)?;
    let start = grammar.serve(|lark| {
        let start = compiler.compile(&String::from_utf8_lossy(&lark))?;
        let mask = from_words(&[start.allowed()]);
        // Otherwise every fork would inherit the freed memory, and could use it uncounted.
        if taken_bytes() > MAX_UNRELEASED_BYTES {
            release_free_memory();
        }
        Ok((ManuallyDrop::new(start), mask))
    })?;

    let mut answer = Meter::new(fork_on_request(grammar.into_socket())?)?;
    let mut matcher = start.clone();
    loop {
        answer.serve(|step| {
            let step = Step::decode(&step);
            if step.position < matcher.position() {
                *matcher = Matcher::clone(&start);
            }
            take_step(&mut matcher, &step).map(|masks| ((), masks.encode()))
        })?;
    }
}

fn take_step(matcher: &mut Matcher, step: &Step) -> Result<Masks, String> {
    matcher.advance(&step.tokens)?;
    let mut began = None;
    matcher.look_ahead(&step.proposed, step.draft_len, || {
        let now = processor_micros();
        now - *began.get_or_insert(now) < MAX_DRAFT_MICROS
    })?;
    Ok(Masks { allowed: matcher.allowed().clone(), draft: matcher.draft().into(), is_light: matcher.is_light() })
}

/// Returns in each child, with that child's socket. If a fork fails, the worker finds its socket closed.
fn fork_on_request(requests: UnixStream) -> io::Result<UnixStream> {
    loop {
        let socket = wire::receive_socket(requests.as_fd())?.ok_or(io::ErrorKind::UnexpectedEof)?;
        // SAFETY: the only other thread waits for this one, and holds no lock.
        if unsafe { libc::fork() } == 0 {
            return Ok(socket.into());
        }
    }
}
