//! Graceful shutdown: the signals that end a router or a worker, and the time that they leave for work in progress.

use std::io;
use std::time::Duration;

use futures_util::future::select_all;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::watch;

/// The time that SIGINT and SIGHUP leave. SIGTERM leaves `--drain-timeout`.
const SHORT_GRACE_PERIOD: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Phase {
    Serving,
    Draining,
    DeadlinePassed,
}

/// How far the process's shutdown has got.
pub struct Shutdown(watch::Receiver<Phase>);

impl Shutdown {
    /// Catches SIGTERM, SIGINT and SIGHUP from this call on, which must be inside a tokio runtime.
    pub fn catch(drain_timeout: Duration) -> io::Result<Self> {
        let mut signals = vec![(signal(SignalKind::terminate())?, drain_timeout)];
        signals.push((signal(SignalKind::interrupt())?, SHORT_GRACE_PERIOD));
        // `nohup` ignores SIGHUP, and catching it would undo that.
        if !is_ignored(libc::SIGHUP) {
            signals.push((signal(SignalKind::hangup())?, SHORT_GRACE_PERIOD));
        }
        let (phase, receiver) = watch::channel(Phase::Serving);
        tokio::spawn(async move {
            let time = next(&mut signals).await;
            phase.send_replace(Phase::Draining);
            let _ = tokio::time::timeout(time, next(&mut signals)).await;
            phase.send_replace(Phase::DeadlinePassed);
        });
        Ok(Self(receiver))
    }

    /// Completes at the first signal.
    pub async fn begun(&self) {
        self.reached(Phase::Draining).await;
    }

    /// Completes when the time is up, or at a second signal.
    pub async fn deadline_passed(&self) {
        self.reached(Phase::DeadlinePassed).await;
    }

    async fn reached(&self, wanted: Phase) {
        let _ = self.0.clone().wait_for(|&phase| phase >= wanted).await;
    }
}

/// Waits for any of `signals`, and returns its grace period.
async fn next(signals: &mut [(Signal, Duration)]) -> Duration {
    let (_, index, _) = select_all(signals.iter_mut().map(|(signal, _)| Box::pin(signal.recv()))).await;
    signals[index].1
}

fn is_ignored(signal: libc::c_int) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}
