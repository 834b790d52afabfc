//! A store for one test, which the test can stall or cut off. The process tests use this file too.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Folder,
    Redis,
    S3,
}

#[derive(Clone, Copy, PartialEq)]
pub enum State {
    Working,
    /// One page that is read will be held back: the next from a server, or a folder's most recent.
    AboutToStall,
    /// That page is being held back. Everything else works.
    Stalled,
    /// A server accepts connections and passes nothing on. A folder's lock is taken, so that it can only be read.
    Silent,
    /// A server drops connections. A folder is replaced by a file.
    Gone,
}

pub struct Store {
    pub kind: Kind,
    /// The server's own port. Baton gets the port of a relay.
    pub port: u16,
    pub secret: String,
    relay_port: u16,
    database: usize,
    root: tempfile::TempDir,
    gate: Arc<Gate>,
}

impl Store {
    /// Returns `None`, and prints that the test is skipped, if there is no such server.
    pub fn new(kind: Kind) -> Option<Self> {
        let gate = Arc::new(Gate { state: Mutex::new(State::Working), changed: Condvar::new() });
        let root = tempfile::tempdir().unwrap();
        let mut store = Self { kind, port: 0, secret: String::new(), relay_port: 0, database: 0, root, gate };
        let variable = match kind {
            Kind::Folder => return Some(store),
            Kind::Redis => "BATON_TEST_REDIS_PORT",
            Kind::S3 => "BATON_TEST_S3_PORT",
        };
        let Ok(port) = std::env::var(variable) else {
            // Written directly, because the test harness hides what a passing test prints.
            let _ = writeln!(io::stderr(), "SKIPPED {}: it needs ci/stores", thread::current().name().unwrap());
            return None;
        };
        (store.port, store.secret) = (port.parse().unwrap(), std::env::var("BATON_TEST_STORES_SECRET").unwrap());
        store.relay_port = relay(store.port, store.gate.clone());
        if kind == Kind::Redis {
            static DATABASES: AtomicUsize = AtomicUsize::new(0);
            store.database = DATABASES.fetch_add(1, Ordering::Relaxed);
            let mut redis = TcpStream::connect(("127.0.0.1", store.port)).unwrap();
            write!(redis, "AUTH {}\r\nSELECT {}\r\nFLUSHDB\r\nQUIT\r\n", store.secret, store.database).unwrap();
            assert_eq!(io::read_to_string(redis).unwrap(), "+OK\r\n".repeat(4));
        }
        Some(store)
    }

    /// What `--hicache-storage` takes.
    pub fn address(&self) -> String {
        match self.kind {
            Kind::Folder => self.root.path().to_str().unwrap().into(),
            Kind::Redis => format!("redis://:{}@127.0.0.1:{}/{}", self.secret, self.relay_port, self.database),
            Kind::S3 => format!("s3://baton/{}", self.name()),
        }
    }

    /// The environment that goes with the address.
    pub fn variables(&self) -> Vec<(String, String)> {
        let endpoint = format!("http://127.0.0.1:{}", self.relay_port);
        let s3 = [("ENDPOINT_URL", &*endpoint), ("ACCESS_KEY_ID", "baton"), ("SECRET_ACCESS_KEY", &self.secret)];
        s3.iter()
            .filter(|_| self.kind == Kind::S3)
            .map(|&(name, value)| (format!("AWS_{name}"), value.into()))
            .collect()
    }

    /// A name that no other test's store has.
    pub fn name(&self) -> String {
        self.root.path().file_name().unwrap().to_str().unwrap().replace('.', "")
    }

    /// Where a folder's pages are.
    pub fn folder(&self) -> PathBuf {
        self.root.path().join("baton-pages")
    }

    /// A folder's whole pages, the most recent first. That is the order of a chain.
    pub fn files(&self) -> Vec<PathBuf> {
        let mut files: Vec<_> = fs::read_dir(self.folder()).unwrap().map(|file| file.unwrap().path()).collect();
        files.retain(|file| file.extension().is_some_and(|extension| extension == "kv"));
        files.sort_by_cached_key(|file| std::cmp::Reverse(fs::metadata(file).unwrap().modified().unwrap()));
        files
    }

    pub fn state(&self) -> State {
        *self.gate.state.lock().unwrap()
    }

    pub fn set(&self, state: State) {
        let (before, aside, gate) = (self.state(), self.root.path().join("aside"), self.gate.clone());
        gate.set(state);
        match (self.kind, before, state) {
            (Kind::Folder, State::Gone, _) => {
                fs::remove_file(self.folder()).unwrap();
                fs::rename(aside, self.folder()).unwrap();
            }
            (Kind::Folder, _, State::Gone) => {
                fs::rename(self.folder(), aside).unwrap();
                fs::write(self.folder(), "").unwrap();
            }
            (Kind::Folder, _, State::Silent) => {
                let ledger = File::open(self.folder().join("ledger")).unwrap();
                ledger.lock().unwrap();
                thread::spawn(move || (gate.wait_out(State::Silent), drop(ledger)));
            }
            (Kind::Folder, _, State::AboutToStall) => stall_file(self.files().remove(0), aside, gate),
            _ => {}
        }
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        self.gate.set(State::Gone);
    }
}

/// What a folder takes on disk, even while it is written to: everything that is counted was there at one moment.
pub fn disk_use(folder: &Path) -> u64 {
    fn list(path: PathBuf, paths: &mut Vec<PathBuf>) {
        fs::read_dir(&path).into_iter().flatten().flatten().for_each(|file| list(file.path(), paths));
        paths.push(path);
    }
    let mut paths = Vec::new();
    list(folder.into(), &mut paths);
    // `incoming` is measured first. Its name is reused, so it could otherwise be counted along with the page that was
    // evicted for it.
    paths.sort_by_key(|path| !path.ends_with("incoming"));
    paths.iter().flat_map(fs::symlink_metadata).map(|file| std::os::unix::fs::MetadataExt::blocks(&file) * 512).sum()
}

struct Gate {
    state: Mutex<State>,
    changed: Condvar,
}

impl Gate {
    fn set(&self, state: State) {
        *self.state.lock().unwrap() = state;
        self.changed.notify_all();
    }

    fn wait_out(&self, state: State) -> State {
        *self.changed.wait_while(self.state.lock().unwrap(), |now| *now == state).unwrap()
    }

    /// Blocks, if this page is the one to be held back.
    fn pass_page(&self) {
        let mut state = self.state.lock().unwrap();
        if *state == State::AboutToStall {
            *state = State::Stalled;
            drop(state);
            self.wait_out(State::Stalled);
        }
    }
}

/// Replaces `file` with a FIFO, which stalls its next reader.
fn stall_file(file: PathBuf, aside: PathBuf, gate: Arc<Gate>) {
    let object = fs::read(&file).unwrap();
    fs::rename(&file, &aside).unwrap();
    // SAFETY: the path is a C string that outlives the call.
    assert_eq!(unsafe { libc::mkfifo(CString::new(file.to_str().unwrap()).unwrap().as_ptr(), 0o600) }, 0);
    thread::spawn(move || {
        let mut pipe = File::options().write(true).open(&file)?;
        fs::rename(aside, file)?;
        gate.pass_page();
        pipe.write_all(&object)
    });
}

/// Starts a relay to `port`, and returns the relay's port.
fn relay(port: u16, gate: Arc<Gate>) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        for near in listener.incoming().flatten() {
            let far = TcpStream::connect(("127.0.0.1", port)).unwrap();
            for (from, to, is_answer) in [(&near, &far, false), (&far, &near, true)] {
                let (from, to, gate) = (from.try_clone().unwrap(), to.try_clone().unwrap(), gate.clone());
                thread::spawn(move || carry(from, to, is_answer, &gate));
            }
        }
    });
    address.port()
}

fn carry(mut from: TcpStream, mut to: TcpStream, is_answer: bool, gate: &Gate) {
    let (mut buffer, _) = (vec![0; 64 << 10], to.set_nodelay(true));
    while let Ok(len @ 1..) = from.read(&mut buffer) {
        if is_answer && buffer[..len.min(2048)].windows(7).any(|bytes| bytes == b"BATONKV") {
            gate.pass_page();
        }
        if gate.wait_out(State::Silent) == State::Gone || to.write_all(&buffer[..len]).is_err() {
            break;
        }
    }
    let _ = (from.shutdown(Shutdown::Both), to.shutdown(Shutdown::Both));
}
