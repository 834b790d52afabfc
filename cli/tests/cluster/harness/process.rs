//! A process that a test started, and that ends with it.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex};

use super::{Api, eventually, fixture};

pub struct Process {
    child: Child,
    log: Arc<Mutex<String>>,
    api: Api,
}

impl Process {
    /// `baton up` on the tiny model, with `flags`.
    pub async fn up(flags: &str) -> Self {
        Self::serving("up", &fixture("tiny-llama3"), flags).await
    }

    /// A worker of `role` on the tiny model. A lone decode worker is a unified server.
    pub async fn worker(role: &str, flags: &str) -> Self {
        Self::serving(role, &fixture("tiny-llama3"), flags).await
    }

    /// Starts a [`server`].
    pub async fn serving(command: &str, model: &Path, flags: &str) -> Self {
        Self::start(&mut server(command, model, flags)).await
    }

    /// A router, once it can use every worker.
    pub async fn router(prefill: &[&Process], decode: &[&Process]) -> Self {
        let mut command = baton("route --port 0");
        for (flag, workers) in [("--prefill", prefill), ("--decode", decode)] {
            workers.iter().for_each(|worker| _ = command.args([flag, worker.url()]));
        }
        let router = Self::start(&mut command).await;
        router.wait_for_workers().await;
        router
    }

    /// Starts `command`, and waits for it to print its URL and to be healthy.
    pub async fn start(command: &mut Command) -> Self {
        let process = Self::listening(command).await;
        eventually("it is healthy", async || process.get("/health").await.0 == 200).await;
        process
    }

    /// Starts `command`, and waits only for it to print its URL.
    pub async fn listening(command: &mut Command) -> Self {
        Self::reading(command, Stdio::null()).await
    }

    /// Like [`listening`](Self::listening), with this standard input.
    pub async fn reading(command: &mut Command, stdin: Stdio) -> Self {
        let mut child = command.stdin(stdin).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let (stdout, stderr) = (child.stdout.take().unwrap(), child.stderr.take().unwrap());
        let log = Arc::new(Mutex::new(String::new()));
        let lines = Arc::clone(&log);
        let logger = std::thread::spawn(move || {
            // A test that is stopped from outside prints nothing as it ends.
            let echoes = std::env::var_os("BATON_TEST_ECHO_LOGS").is_some();
            for line in BufReader::new(stderr).lines().map_while(Result::ok) {
                echoes.then(|| eprintln!("| {line}"));
                *lines.lock().unwrap() += &(line + "\n");
            }
        });
        let find_url = move || {
            let mut lines = BufReader::new(stdout).lines().map_while(Result::ok);
            lines.find_map(|line| Some(line.strip_prefix("listening on ")?.to_owned()))
        };
        let Some(url) = tokio::task::spawn_blocking(find_url).await.unwrap() else {
            logger.join().unwrap();
            panic!("{command:?} ended with {:?}:\n{}", child.wait(), log.lock().unwrap());
        };
        Self { child, log, api: Api::new(url) }
    }

    /// Runs `baton ARGUMENTS`, which must fail, and gives what it said.
    pub fn refusal(arguments: &str, model: &Path) -> String {
        let output = baton(arguments).arg("--model-path").arg(model).output().unwrap();
        assert!(!output.status.success(), "`baton {arguments}` succeeded");
        String::from_utf8(output.stderr).unwrap()
    }

    /// Runs `baton ARGUMENTS --url ...` against this process, and gives its output.
    pub fn command(&self, arguments: &str) -> String {
        succeed(arguments, self.url())
    }

    /// Like [`command`](Self::command), but the test's other futures go on meanwhile.
    pub async fn run(&self, arguments: &str) -> String {
        let (arguments, url) = (arguments.to_owned(), self.url().to_owned());
        tokio::task::spawn_blocking(move || succeed(&arguments, &url)).await.unwrap()
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// The log so far. A line can arrive after the reply that it is about, so wait for one that must be there.
    pub fn log(&self) -> String {
        self.log.lock().unwrap().clone()
    }

    /// The log of a process that is ending, once all of it has been read.
    pub async fn whole_log(&self) -> String {
        eventually("the log has ended", async || Arc::strong_count(&self.log) == 1).await;
        self.log()
    }

    pub async fn wait_for_log(&self, text: &str) {
        eventually(&format!("the log says {text:?}"), async || self.log.lock().unwrap().contains(text)).await;
    }

    /// Waits until the log has `text` `count` times, and asserts that it has no more.
    pub async fn assert_logged(&self, text: &str, count: usize) {
        let found = || self.log.lock().unwrap().matches(text).count();
        eventually(&format!("the log says {text:?} {count} times"), async || found() >= count).await;
        assert_eq!(found(), count, "{text}");
    }

    pub fn wait(&mut self) -> ExitStatus {
        self.child.wait().unwrap()
    }

    /// Signals a process that the test started, or a worker of one. After `SIGSTOP`, it waits until the process is frozen.
    pub fn signal(pid: u32, signal: libc::c_int) {
        // SAFETY: it takes no pointers.
        assert_eq!(unsafe { libc::kill(pid as libc::pid_t, signal) }, 0);
        // One thread takes the signal and then stops the others, which serve requests until it is scheduled.
        while signal == libc::SIGSTOP && has_unstopped_thread(pid) {
            std::thread::yield_now();
        }
    }
}

fn has_unstopped_thread(pid: u32) -> bool {
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let mut statuses = threads.filter_map(|thread| std::fs::read_to_string(thread.path().join("status")).ok());
    statuses.any(|status| ["(running)", "sleep"].iter().any(|state| status.contains(state)))
}

fn succeed(arguments: &str, url: &str) -> String {
    let output = baton(arguments).args(["--url", url]).stdin(Stdio::null()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// `baton COMMAND` on `model`, not yet started. It runs on the CPU unless `flags` say otherwise.
pub fn server(command: &str, model: &Path, flags: &str) -> Command {
    let defaults = "--device cpu --threads 1 --disaggregation-bootstrap-port 0";
    let mut command = baton(&format!("{command} --port 0 {defaults} {flags}"));
    command.arg("--model-path").arg(model);
    command
}

/// `baton ARGUMENTS`, with nothing from the environment that would change it. A router hands every prompt off unless
/// it is given `--handoff auto`, so that a test's path does not depend on measured times.
pub fn baton(arguments: &str) -> Command {
    let mut command = super::bare_command();
    command.args(shlex::split(arguments).unwrap()).env_remove("BATON_CLUSTER_SECRET").env_remove("RUST_LOG");
    command.env_remove("BATON_ADMIN_API_KEY").env_remove("BATON_SERVER_API_KEY");
    command.env("XDG_STATE_HOME", env!("CARGO_TARGET_TMPDIR")).env("BATON_HANDOFF", "always");
    command
}

impl std::ops::Deref for Process {
    type Target = Api;

    fn deref(&self) -> &Api {
        &self.api
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!("--- log of {} ---\n{}", self.url(), self.log.lock().unwrap());
        }
    }
}
