//! Runs each rank in a process of its own. NCCL may deadlock when threads of one process launch graphs that hold its calls.

use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::{Mutex, PoisonError};

use baton_kernels::{ProcessGroup, cuda};
use baton_program::Split;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::rig;

const ORDER: &str = "BATON_TEST_RANK";

/// What a rank's process is told.
#[derive(Serialize, Deserialize)]
struct Order<Job> {
    job: Job,
    split: Split,
    ordinal: usize,
    links: Vec<Option<RawFd>>,
    result: PathBuf,
}

/// Gives the result of `job` on each rank, or nothing if there are too few GPUs.
///
/// Each process runs the calling test again, which must start with [`serve_if_rank`].
pub fn on_ranks<T: DeserializeOwned>(tp: usize, pp: usize, job: impl Serialize) -> Vec<T> {
    // Ranks of two process groups that waited on each other's GPUs would wait for ever. Other tests keep to GPU 0.
    static GPUS: Mutex<()> = Mutex::new(());
    let (_turn, ranks) = (GPUS.lock().unwrap_or_else(PoisonError::into_inner), tp * pp);
    let Some(first) = cuda::gpu_count().checked_sub(ranks) else {
        rig::say_skipped(&format!("TP {tp} with PP {pp} needs {ranks} GPUs"));
        return Vec::new();
    };
    let mut links = Vec::from_iter((0..ranks).map(|_| Vec::from_iter((0..ranks).map(|_| None))));
    let (listener, folder) = (TcpListener::bind("127.0.0.1:0").unwrap(), tempfile::tempdir().unwrap());
    for (one, other) in (0..ranks).flat_map(|one| (0..one).map(move |other| (one, other))) {
        links[one][other] = Some(TcpStream::connect(listener.local_addr().unwrap()).unwrap());
        links[other][one] = Some(listener.accept().unwrap().0);
    }
    let start = |(rank, own): (usize, Vec<Option<TcpStream>>)| {
        let links = Vec::from_iter(own.iter().map(|link| link.as_ref().map(TcpStream::as_raw_fd)));
        let (split, result) = (Split { tp, pp, rank }, folder.path().join(rank.to_string()));
        let order = Order { job: &job, split, ordinal: first + rank, links, result };
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", std::thread::current().name().unwrap(), "--nocapture"]).stdout(Stdio::null());
        command.env(ORDER, serde_json::to_string(&order).unwrap());
        let links = order.links;
        // SAFETY: `fcntl` and `prctl` are safe between a fork and an exec.
        unsafe {
            command.pre_exec(move || {
                links.iter().flatten().for_each(|&link| _ = libc::fcntl(link, libc::F_SETFD, 0));
                #[cfg(target_os = "linux")]
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                Ok(())
            });
        }
        command.spawn().unwrap()
    };
    let children = Vec::from_iter(links.into_iter().enumerate().map(start));
    let finish = |(rank, mut child): (usize, std::process::Child)| {
        assert!(child.wait().unwrap().success(), "rank {rank} of TP {tp} with PP {pp} failed, and has said why above");
        serde_json::from_slice(&std::fs::read(folder.path().join(rank.to_string())).unwrap()).unwrap()
    };
    children.into_iter().enumerate().map(finish).collect()
}

/// In a process that [`on_ranks`] started, runs the job on the rank's GPU, and exits.
pub fn serve_if_rank<Job: DeserializeOwned, T: Serialize>(run: impl FnOnce(Job, ProcessGroup, usize) -> T) {
    let Ok(order) = std::env::var(ORDER) else { return };
    let Order { job, split, ordinal, links, result } = serde_json::from_str(&order).unwrap();
    // SAFETY: the parent left these open for this process.
    let links = links.into_iter().map(|link| link.map(|link| unsafe { TcpStream::from_raw_fd(link) })).collect();
    std::fs::write(result, serde_json::to_vec(&run(job, ProcessGroup { split, links }, ordinal)).unwrap()).unwrap();
    std::process::exit(0);
}
