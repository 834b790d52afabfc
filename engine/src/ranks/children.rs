//! Child rank processes. The first rank of a host spawns the others there, from the same program and arguments.

use std::ffi::OsString;
use std::io::{self, Write};
use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use baton_transfer::{ClusterSecret, rank_link};
use serde::{Deserialize, Serialize};

use super::FAILURE_GRACE;
use crate::{RankConfig, threads};

/// The environment variable that tells a process that its standard input holds [`RankSpawnArgs`].
const CHILD_RANK_VARIABLE: &str = "BATON_CHILD_RANK";
const MAX_SPAWN_ARGS_BYTES: usize = 64 << 10;
/// How long child ranks get to exit. It is long enough for pending writes to L3.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

/// What a child rank is told by the process that spawns it. It holds secrets, so it comes through a pipe, where no
/// other user can see it.
#[derive(Serialize, Deserialize)]
pub struct RankSpawnArgs {
    /// The rank that this process is.
    pub rank: usize,
    /// The cluster secret, which may be empty.
    pub secret: ClusterSecret,
    /// The secret that this worker's ranks prove to each other.
    pub(super) link_secret: ClusterSecret,
    pub(super) leader: SocketAddr,
    pub(super) parent: u32,
    folder: OsString,
}

impl RankSpawnArgs {
    /// Reads the arguments from standard input, if another rank spawned this process.
    pub fn receive() -> io::Result<Option<Self>> {
        std::env::var_os(CHILD_RANK_VARIABLE)
            .map(|_| rank_link::read(&mut io::stdin(), MAX_SPAWN_ARGS_BYTES))
            .transpose()
    }

    /// The model's folder.
    pub fn folder(&self) -> &Path {
        Path::new(&self.folder)
    }
}

/// The ranks that this process has spawned. The channel disconnects when all of them have exited.
pub(super) struct ChildRanks(Mutex<mpsc::Receiver<()>>);

impl ChildRanks {
    /// Spawns this host's other ranks. `on_loss` is called if a child fails. By then the leader has usually seen the
    /// failure on the child's link, with a better reason.
    pub fn start(
        config: &RankConfig,
        leader: SocketAddr,
        [secret, link_secret]: [&ClusterSecret; 2],
        folder: &Path,
        on_loss: impl Fn(String) + Send + Sync + 'static,
    ) -> Self {
        let (on_loss, (alive, ended)) = (Arc::new(on_loss), mpsc::channel::<()>());
        for rank in config.first_rank() + 1..config.first_rank() + config.local_ranks() {
            let (secret, link_secret, parent) = (secret.clone(), link_secret.clone(), std::process::id());
            let spawn_args = RankSpawnArgs { rank, secret, link_secret, leader, parent, folder: folder.into() };
            let (on_loss, alive) = (Arc::clone(&on_loss), alive.clone());
            threads::spawn("child", move || {
                let outcome = run(&spawn_args);
                drop(alive);
                std::thread::sleep(FAILURE_GRACE);
                match outcome {
                    Ok(status) if status.success() => {}
                    Ok(status) => on_loss(format!("rank {rank} has ended ({status})")),
                    Err(error) => on_loss(format!("rank {rank} cannot be started: {error}")),
                }
            });
        }
        Self(Mutex::new(ended))
    }

    /// Waits for the children to exit by themselves, for at most [`EXIT_TIMEOUT`].
    pub fn wait(&self) {
        let _ = self.0.lock().unwrap().recv_timeout(EXIT_TIMEOUT);
    }
}

fn run(spawn_args: &RankSpawnArgs) -> io::Result<ExitStatus> {
    let mut command = own_program();
    command.args(std::env::args_os().skip(1)).env(CHILD_RANK_VARIABLE, "1").stdin(Stdio::piped()).stdout(Stdio::null());
    die_with_parent(&mut command);
    // A terminal or a service manager signals every process. Children ignore that, so that the leader can drain.
    // SAFETY: the closure makes two system calls, which are async-signal-safe, and allocates nothing.
    unsafe {
        command.pre_exec(|| {
            libc::signal(libc::SIGINT, libc::SIG_IGN);
            libc::signal(libc::SIGTERM, libc::SIG_IGN);
            Ok(())
        });
    }
    let mut child = command.spawn()?;
    // If this fails, the child's status says why.
    let _ = child.stdin.take().expect("it is piped").write_all(&rank_link::encode(spawn_args));
    child.wait()
}

/// The program that this process runs, even if its file has since been rebuilt, upgraded or removed.
pub fn own_program() -> Command {
    // The path of a replaced file ends in " (deleted)". The real path is preferred, because it names the child in `ps`.
    Command::new(std::env::current_exe().ok().filter(|path| path.exists()).unwrap_or_else(|| "/proc/self/exe".into()))
}

/// On Linux, has the kernel kill the child, even a stopped one, when the *thread* that spawned it ends.
pub fn die_with_parent(command: &mut Command) {
    let parent = std::process::id();
    // SAFETY: the closure makes two system calls, which are async-signal-safe, and allocates nothing.
    unsafe {
        command.pre_exec(move || {
            #[cfg(target_os = "linux")]
            if libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong) != 0 {
                return Err(io::Error::last_os_error());
            }
            // The parent may have died before the request took effect.
            if std::os::unix::process::parent_id() == parent { Ok(()) } else { Err(io::ErrorKind::NotFound.into()) }
        });
    }
}
