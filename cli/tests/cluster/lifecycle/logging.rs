//! A log that nobody reads.

use std::io::{BufRead, BufReader, Write};
use std::os::fd::AsRawFd;
use std::process::{Child, Stdio};

use crate::harness::{Api, Process, baton, eventually, fixture, prompt, sampled};

struct KillOnDrop(Child);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[tokio::test]
async fn a_server_whose_log_is_full_serves_and_can_be_stopped() {
    for command in ["up", "decode"] {
        let (_unread, mut log) = std::io::pipe().unwrap();
        // SAFETY: it takes no pointers.
        let capacity = unsafe { libc::fcntl(log.as_raw_fd(), libc::F_GETPIPE_SZ) };
        log.write_all(&vec![b'\n'; capacity as usize]).unwrap();
        let flags = "--port 0 --device cpu --threads 1 --disaggregation-bootstrap-port 0 --log-requests --model-path";
        let mut command = baton(&format!("{command} {flags}"));
        command.arg(fixture("tiny-llama3")).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(log);
        let mut server = KillOnDrop(command.spawn().unwrap());
        let stdout = BufReader::new(server.0.stdout.take().unwrap());
        let line = tokio::task::spawn_blocking(|| stdout.lines().next());
        let line = tokio::time::timeout(crate::harness::TEST_TIMEOUT, line).await.unwrap().unwrap().unwrap().unwrap();
        let api = Api::new(line.strip_prefix("listening on ").unwrap().into());
        eventually("it is healthy", async || api.get("/health").await.0 == 200).await;
        for seed in 0..4 {
            api.generate(&sampled(&prompt(seed, 40), 4)).await;
        }
        Process::signal(server.0.id(), libc::SIGTERM);
        eventually("it has ended", async || server.0.try_wait().unwrap().is_some()).await;
    }
}
