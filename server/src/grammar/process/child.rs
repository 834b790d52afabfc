//! The main function of the grammars' processes.

use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use baton_budget::release_free_memory;

use super::meter::{Meter, serve_unmetered};
use super::{VARIABLE, from_words, to_words, wire};
use crate::grammar::MAX_MEMORY_BYTES;
use crate::grammar::compiler::Compiler;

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
    let thread = std::thread::Builder::new().name("grammar".into()).stack_size(STACK_BYTES);
    let _ = thread.spawn(|| std::process::exit(serve().is_err().into())).map(|thread| thread.join());
    std::process::exit(1);
}

/// Each generation goes on from where its parent forked it. Nothing large is dropped at the end, because freeing what a
/// fork has inherited copies every page of it.
fn serve() -> io::Result<()> {
    let mut root = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    // SAFETY: nothing else uses standard input. A descendant that kept it open would hide the end of the root.
    unsafe { libc::dup2(libc::STDOUT_FILENO, libc::STDIN_FILENO) };
    let compiler = serve_unmetered(&mut root, |card| {
        Compiler::new(serde_json::from_slice(&card).map_err(|error| error.to_string())?).map(ManuallyDrop::new)
    })?;
    // Otherwise every fork would inherit the freed memory, and could use it uncounted.
    release_free_memory();

    let mut grammar = Meter::new(fork_on_request(root)?)?;
    let mut matcher = grammar.serve(|lark| {
        let mut matcher = compiler.compile(&String::from_utf8_lossy(&lark))?;
        let mask = from_words(&compiler.advance(&mut matcher, &[])?);
        release_free_memory();
        Ok((ManuallyDrop::new(matcher), mask))
    })?;

    let mut answer = Meter::new(fork_on_request(grammar.into_socket())?)?;
    loop {
        answer.serve(|tokens| Ok(((), from_words(&compiler.advance(&mut matcher, &to_words::<Vec<_>>(&tokens))?))))?;
    }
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
