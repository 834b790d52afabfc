//! Where a serving process runs, and how it ends by itself.

/// The name of the threads that run HTTP handlers.
pub(crate) const HTTP_THREAD: &str = "http";

/// A broken invariant ends the worker, so that nothing serves from state that a thread abandoned. A panic in an HTTP
/// handler touches no such state, and costs only its own request.
pub(crate) fn exit_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        if std::thread::current().name() != Some(HTTP_THREAD) {
            std::process::abort();
        }
    }));
}

/// Ends the process when its standard input closes.
pub(crate) fn exit_with_stdin() {
    std::thread::spawn(|| {
        let _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
        std::process::exit(0);
    });
}

/// This machine's name.
pub(crate) fn host_name() -> Option<String> {
    Some(std::fs::read_to_string("/proc/sys/kernel/hostname").ok()?.trim().to_owned())
}
