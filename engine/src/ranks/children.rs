//! The first rank of a host starts the others there: the same program, with the same arguments.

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

use super::{GRACE, RankConfig};
use crate::threads;

/// Says that standard input has a summons.
const VARIABLE: &str = "BATON_SUMMONED";
const MAX_SUMMONS_BYTES: usize = 64 << 10;
/// Long enough for pending writes to L3.
const EXIT_PATIENCE: Duration = Duration::from_secs(5);

/// What a rank is told by the process that starts it. It comes through a pipe, where no other user can see it.
#[derive(Serialize, Deserialize)]
pub struct Summons {
    /// The rank that this process is.
    pub rank: usize,
    /// The cluster's, which may be empty.
    pub secret: ClusterSecret,
    /// What ranks prove to each other.
    pub(super) link_secret: ClusterSecret,
    pub(super) leader: SocketAddr,
    pub(super) parent: u32,
    folder: OsString,
}

impl Summons {
    /// This process's, if another rank started it.
    pub fn receive() -> io::Result<Option<Self>> {
        std::env::var_os(VARIABLE).map(|_| rank_link::read(&mut io::stdin(), MAX_SUMMONS_BYTES)).transpose()
    }

    /// Where the model is.
    pub fn folder(&self) -> &Path {
        Path::new(&self.folder)
    }
}

/// Disconnects when all have ended.
pub(super) struct Children(Mutex<mpsc::Receiver<()>>);

impl Children {
    /// `secrets` are the cluster's and the links'. `on_loss` is told of a child that fails, though in most cases the
    /// leader has heard of it by then, with a better reason.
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
            let summons = Summons { rank, secret, link_secret, leader, parent, folder: folder.into() };
            let (on_loss, alive) = (Arc::clone(&on_loss), alive.clone());
            threads::spawn("child", move || {
                let outcome = run(&summons);
                drop(alive);
                std::thread::sleep(GRACE);
                match outcome {
                    Ok(status) if status.success() => {}
                    Ok(status) => on_loss(format!("rank {rank} has ended ({status})")),
                    Err(error) => on_loss(format!("rank {rank} cannot be started: {error}")),
                }
            });
        }
        Self(Mutex::new(ended))
    }

    /// Gives them time to end by themselves.
    pub fn wait(&self) {
        let _ = self.0.lock().unwrap().recv_timeout(EXIT_PATIENCE);
    }
}

fn run(summons: &Summons) -> io::Result<ExitStatus> {
    let mut command = own_program();
    command.args(std::env::args_os().skip(1)).env(VARIABLE, "1").stdin(Stdio::piped()).stdout(Stdio::null());
    die_with_parent(&mut command);
    // A terminal or a service manager signals every process, and the leader needs its ranks to finish its answers.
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
    let _ = child.stdin.take().expect("it is piped").write_all(&rank_link::encode(summons));
    child.wait()
}

/// The program that this process runs, even if its file has since been rebuilt, upgraded or removed.
pub fn own_program() -> Command {
    // The path of a file that has been replaced ends in " (deleted)". Its own path gives a child the better name.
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
