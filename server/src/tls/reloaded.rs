//! A value that follows the PEM files that it was read from.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
const MAX_BYTES: usize = 4 << 20;

type Texts = Result<Vec<String>, String>;

pub(super) struct Reloaded<T> {
    paths: Vec<PathBuf>,
    parse: fn(&[String]) -> Result<T, String>,
    /// When the files were last read, what they held, and the last good value.
    state: Mutex<(Instant, Texts, Arc<T>)>,
}

impl<T> Reloaded<T> {
    pub fn new<'a>(
        paths: impl IntoIterator<Item = &'a Path>,
        parse: fn(&[String]) -> Result<T, String>,
    ) -> Result<Self, String> {
        let paths: Vec<_> = paths.into_iter().map(PathBuf::from).collect();
        let texts = read_all(&paths)?;
        let value = parse(&texts).map_err(|why| format!("{paths:?}: {why}"))?;
        Ok(Self { paths, parse, state: Mutex::new((Instant::now(), Ok(texts), Arc::new(value))) })
    }

    /// The newest good value. It compares contents, because a renewal may swap a link or keep a file's times.
    pub fn get(&self) -> Arc<T> {
        let (checked_at, known, value) = &mut *self.state.lock().expect("nothing panics under this lock");
        if checked_at.elapsed() >= CHECK_INTERVAL {
            let texts = read_all(&self.paths);
            if texts != *known {
                match texts.as_deref().map_err(String::clone).and_then(self.parse) {
                    Ok(new) => {
                        *value = Arc::new(new);
                        tracing::info!("reloaded {:?}", self.paths);
                    }
                    Err(why) => tracing::warn!("keeping what {:?} held before: {why}", self.paths),
                }
            }
            (*checked_at, *known) = (Instant::now(), texts);
        }
        Arc::clone(value)
    }
}

fn read_all(paths: &[PathBuf]) -> Texts {
    paths.iter().map(|path| read(path).map_err(|why| format!("cannot read {path:?}: {why}"))).collect()
}

fn read(path: &Path) -> Result<String, Box<dyn std::error::Error>> {
    // A pipe could not be read a second time, and opening one may block.
    if !path.metadata()?.is_file() {
        return Err("it is not a regular file".into());
    }
    let mut bytes = Vec::new();
    if File::open(path)?.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)? > MAX_BYTES {
        return Err(format!("it is larger than {} MiB", MAX_BYTES >> 20).into());
    }
    let text = baton_text::decode_lossy(&bytes).replace('\r', "\n");
    Ok(baton_text::lines(&text).flat_map(|line| [line.trim(), "\n"]).collect())
}

/// It shows only the paths, because the files may hold a key.
impl<T> fmt::Debug for Reloaded<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.paths.fmt(formatter)
    }
}
