//! `baton top`, on a pseudo-terminal and on a pipe, and `baton completions`.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::process::CommandExt;
use std::process::Child;
use std::ptr::{null, null_mut};
use std::sync::{Arc, Mutex};

use crate::harness::{Process, baton, eventually, prompt, sampled};

const LEAVE_SCREEN: &str = "\x1b[?1049l";
const SHOW_CURSOR: &str = "\x1b[?25h";

/// `baton top` on a terminal of its own.
struct Top {
    child: Child,
    terminal: File,
    output: Arc<Mutex<Vec<u8>>>,
}

impl Top {
    fn start(url: &str) -> Self {
        let (mut ours, mut theirs) = (0, 0);
        let size = libc::winsize { ws_row: 24, ws_col: 80, ws_xpixel: 0, ws_ypixel: 0 };
        // SAFETY: the pointers are valid for the call, and nothing else owns the new descriptors.
        let (terminal, theirs) = unsafe {
            assert_eq!(libc::openpty(&mut ours, &mut theirs, null_mut(), null(), &size), 0);
            (File::from_raw_fd(ours), File::from_raw_fd(theirs))
        };
        let mut command = baton(&format!("top --interval 0.05 --url {url}"));
        command.env("TERM", "xterm").stdin(theirs.try_clone().unwrap()).stdout(theirs);
        // SAFETY: both calls are safe after a fork. They keep it away from the terminal that runs the tests.
        unsafe {
            command.pre_exec(|| {
                libc::setsid();
                libc::ioctl(0, libc::TIOCSCTTY, 0);
                Ok(())
            })
        };
        let top = Self { child: command.spawn().unwrap(), terminal, output: Arc::default() };
        let (mut reader, output, mut buffer) = (top.terminal.try_clone().unwrap(), Arc::clone(&top.output), [0; 4096]);
        std::thread::spawn(move || {
            while let Ok(len @ 1..) = reader.read(&mut buffer) {
                output.lock().unwrap().extend(&buffer[..len]);
            }
        });
        top
    }

    /// Waits for `text`. Only cells that change are written, so every cell of `text` must be new.
    async fn wait_for(&self, text: &str) {
        let is_shown = async || String::from_utf8_lossy(&self.output.lock().unwrap()).contains(text);
        eventually(&format!("the terminal gets {text:?}"), is_shown).await;
    }

    fn echoes(&self) -> bool {
        // SAFETY: zeros are a valid `termios`, and the pointer is valid for the call.
        unsafe {
            let mut modes: libc::termios = std::mem::zeroed();
            assert_eq!(libc::tcgetattr(self.terminal.as_raw_fd(), &mut modes), 0);
            modes.c_lflag & libc::ECHO != 0
        }
    }
}

impl Drop for Top {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[tokio::test]
async fn every_way_out_restores_the_terminal() {
    let worker = Process::worker("decode", "").await;
    for way in [Ok("q"), Ok("\x03"), Err(libc::SIGTERM), Err(libc::SIGINT), Err(libc::SIGHUP)] {
        let mut top = Top::start(worker.url());
        top.wait_for("ADDRESS").await;
        assert!(!top.echoes());
        match way {
            Ok(key) => top.terminal.write_all(key.as_bytes()).unwrap(),
            Err(signal) => Process::signal(top.child.id(), signal),
        }
        top.wait_for(LEAVE_SCREEN).await;
        top.wait_for(SHOW_CURSOR).await;
        assert!(top.child.wait().unwrap().success() && top.echoes(), "{way:?}");
    }
}

#[tokio::test]
async fn it_says_when_the_server_stops_answering_and_goes_on_when_it_is_back() {
    let worker = Process::worker("decode", "").await;
    Process::signal(worker.pid(), libc::SIGSTOP);
    let top = Top::start(worker.url());
    top.wait_for("trying.").await;
    Process::signal(worker.pid(), libc::SIGCONT);
    top.wait_for("ADDRESS").await;
}

#[tokio::test]
async fn a_pipe_gets_one_plain_report_of_what_the_cluster_is_doing() {
    let cluster = Process::up("--hicache-ratio 2").await;
    let load = async {
        for seed in 1.. {
            cluster.generate(&sampled(&[prompt(0, 48), prompt(seed, 48)].concat(), 4)).await;
        }
    };
    let is_busy = async || {
        let report = cluster.run("top --interval 0.3").await;
        assert!(!report.contains('\x1b') && report.contains("2/2 up") && report.contains("\nprefill "), "{report}");
        let line = |label| report.lines().find_map(|line| line.strip_prefix(label)).unwrap().trim_start();
        ["Requests", "Prompts", "Output", "KV transfer"]
            .iter()
            .all(|label| !line(*label).starts_with("0 ") && !line(*label).starts_with("0/"))
            && line("Cache hits").starts_with("50%")
            && line("Cache hits").contains("L1 50%")
            && ["First token", "Token gap"].iter().all(|label| line(*label).starts_with("p50"))
    };
    tokio::select! {
        () = load => unreachable!(),
        () = eventually("the report shows the load", is_busy) => {}
    }
}

#[test]
fn bash_completes_a_flag_of_a_nested_command() {
    let script = baton("completions bash").output().unwrap().stdout;
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(&script).unwrap();
    let complete =
        "source $0; COMP_WORDS=(baton bench serve --good); COMP_CWORD=3; _baton baton --good serve; echo $COMPREPLY";
    let output = std::process::Command::new("bash").args(["-c", complete]).arg(file.path()).output().unwrap();
    assert_eq!(output.stdout, b"--goodput\n", "{output:?}");
}
