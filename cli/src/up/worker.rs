//! One worker process: started, restarted when it dies, and never left behind.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use baton_daemon::SecretFlags;
use baton_router::Url;
use baton_server::Role;
use baton_worker::{die_with_parent, own_program};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::{Child, ChildStderr, ChildStdin, Command};
use tokio::task::JoinHandle;

use super::plan::{WorkerPlan, flag, take_secrets};

const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(10);
/// A worker that lived this long is not crashing in a loop, so the backoff starts over.
const STABLE_AFTER: Duration = Duration::from_secs(1);
const STOP_TIMEOUT: Duration = Duration::from_secs(4);
/// How long a worker's log may take to end after the worker has. A child of the worker can hold the pipe open.
const LOG_TIMEOUT: Duration = Duration::from_secs(2);
/// The most of a worker's log that is held in memory.
const MAX_HELD_BYTES: usize = 64 << 10;

pub struct WorkerProcess {
    pub role: Role,
    flags: Vec<OsString>,
    variables: Vec<(OsString, String)>,
    /// The worker ends when its stdin closes, which the system does however this process ends.
    process: Option<(Child, ChildStdin)>,
    /// Copies the running worker's log to ours.
    relay: Option<JoinHandle<()>>,
    has_port: bool,
}

impl WorkerProcess {
    pub fn new(WorkerPlan { role, mut flags, .. }: WorkerPlan, folder: &Path, secret: Option<String>) -> WorkerProcess {
        flags.push(flag("model-path", folder));
        let mut variables = take_secrets(&mut flags);
        variables.extend(secret.map(|secret| (SecretFlags::VARIABLE.into(), secret)));
        WorkerProcess { role, flags, variables, process: None, relay: None, has_port: false }
    }

    fn command(&self) -> Command {
        let mut command = Command::from(own_program());
        command.arg(self.role.to_string()).args(&self.flags);
        command.envs(self.variables.iter().cloned());
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        // The worker gets its own process group. Ctrl-C then reaches only this process, which does not mistake the exit
        // for a crash.
        command.process_group(0).kill_on_drop(true);
        // This ends even a worker that is stopped by SIGSTOP, and so cannot see its stdin close.
        die_with_parent(command.as_std_mut());
        command
    }

    /// Returns once the worker can serve. Poll it on the main thread only: see `die_with_parent`.
    pub async fn start(&mut self) -> anyhow::Result<Url> {
        let role = self.role;
        let mut child = self.command().spawn().with_context(|| format!("cannot start a {role} worker"))?;
        let (Some(stdin), Some(stdout), Some(mut stderr)) =
            (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            unreachable!("all three are piped")
        };
        let (child, _) = self.process.insert((child, stdin));

        // Workers tend to fail for the same reason. Holding their logs back until they are up shows it once.
        let (mut log, mut lines) = (Vec::new(), BufReader::new(stdout).lines());
        let line = tokio::select! {
            line = lines.next_line() => line?,
            () = hold(&mut stderr, &mut log) => None,
        };
        let Some(line) = line else {
            hold(&mut stderr, &mut log).await;
            let status = child.wait().await?;
            let message = format!("the {role} worker did not start ({status})\n{}", String::from_utf8_lossy(&log));
            bail!("{}", message.trim_end());
        };
        self.relay = Some(tokio::spawn(relay(log, stderr)));

        let url = line.strip_prefix("listening on ").and_then(|url| Url::parse(url).ok());
        let url = url.with_context(|| format!("the {role} worker printed {line:?} in place of its address"))?;
        if !std::mem::replace(&mut self.has_port, true) {
            // The router knows a worker by its URL.
            self.flags.push(flag("port", url.port_or_known_default().unwrap_or_default().to_string()));
        }
        Ok(url)
    }

    /// Restarts the worker whenever it ends. Never returns.
    pub async fn supervise(&mut self) {
        let mut backoff = FIRST_BACKOFF;
        loop {
            let since = Instant::now();
            let (child, _) = self.process.as_mut().expect("only a started worker is supervised");
            let status = child.wait().await.map_or_else(|error| error.to_string(), |status| status.to_string());
            tracing::warn!("a {} worker ended ({status}); restarting it", self.role);
            if since.elapsed() >= STABLE_AFTER {
                backoff = FIRST_BACKOFF;
            }
            loop {
                tokio::time::sleep(backoff).await;
                backoff = MAX_BACKOFF.min(backoff * 2);
                let Err(error) = self.start().await else { break };
                tracing::error!("{error:#}");
            }
        }
    }

    /// Returns once the process is gone and its log is copied. It gets a moment to finish its writes to L3.
    pub async fn stop(&mut self) {
        let Some((child, _)) = &mut self.process else { return };
        for (pid, signal) in child.id().into_iter().flat_map(|pid| [(pid, libc::SIGINT), (pid, libc::SIGCONT)]) {
            // SAFETY: it takes no pointers, and a child that has not been waited for keeps its id.
            unsafe { libc::kill(pid as libc::pid_t, signal) };
        }
        if tokio::time::timeout(STOP_TIMEOUT, child.wait()).await.is_err() {
            // This fails only if it is gone already.
            let _ = child.kill().await;
        }
        if let Some(relay) = self.relay.take() {
            let _ = tokio::time::timeout(LOG_TIMEOUT, relay).await;
        }
    }
}

/// Reads `stderr` to its end, and keeps the last part in `log`. Nothing is lost if it is cancelled.
async fn hold(stderr: &mut ChildStderr, log: &mut Vec<u8>) {
    while stderr.read_buf(log).await.is_ok_and(|count| count > 0) {
        log.drain(..log.len().saturating_sub(MAX_HELD_BYTES));
    }
}

/// Copies a worker's log to stderr in whole lines, so that those of several workers do not mix.
async fn relay(held: Vec<u8>, stderr: ChildStderr) {
    let mut log = BufReader::new(AsyncReadExt::chain(io::Cursor::new(held), stderr));
    let mut line = Vec::new();
    while (&mut log).take(MAX_HELD_BYTES as u64).read_until(b'\n', &mut line).await.is_ok_and(|count| count > 0) {
        // The worker must be drained even if nobody listens.
        let _ = baton_budget::stderr::Stderr.write_all(&line);
        line.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn stopping_a_worker_copies_the_end_of_its_log() {
        let mut child = Command::new("true").stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let (stdin, stderr) = (child.stdin.take().unwrap(), child.stderr.take().unwrap());
        child.wait().await.unwrap();
        let relay = tokio::spawn(relay(Vec::new(), stderr));
        let (task, process) = (relay.abort_handle(), Some((child, stdin)));
        let mut worker = WorkerProcess {
            role: Role::Decode,
            flags: Vec::new(),
            variables: Vec::new(),
            process,
            relay: Some(relay),
            has_port: true,
        };
        worker.stop().await;
        assert!(task.is_finished());
    }
}
