//! Fetches `owner/name:QUANT`: the one GGUF model of a repository that has `QUANT` in its file's name.

use std::fs;
use std::path::{Path, PathBuf};

use bytes::Bytes;

use super::cache::{RepoCache, Snapshot};
use super::client::{HubClient, Lookup, root_cause};
use super::{Hub, SnapshotFetch};
use crate::error::{CheckpointError, Result};
use crate::gguf::files::{models, part_names};
use crate::gguf::{Gguf, Header};
use crate::weights::is_plain_name;

/// How many folders deep a model's files may lie.
const MAX_DEPTH: usize = 3;

/// A model's name on the hub.
pub(super) struct Name<'a> {
    pub whole: &'a str,
    pub repo: &'a str,
    pub revision: &'a str,
    pub quant: &'a str,
}

/// A model's files on the hub, whose headers have been read.
struct Remote {
    client: HubClient,
    snapshot: Snapshot,
    first: String,
    outline: Gguf,
}

impl Name<'_> {
    /// The model's first file in the cache. The headers come first, so that a model that cannot be served is refused early.
    pub async fn fetch(&self, hub: &Hub) -> Result<PathBuf> {
        let cache = RepoCache::new(&hub.cache, self.repo);
        if let Some(path) = self.cached(&cache) {
            return Ok(path);
        }
        let Remote { client, snapshot, first, outline } = self.remote(hub, &cache).await?;
        outline.tokenizer()?;
        (hub.check_config)(outline.config)?;
        for file in part_names(&first) {
            SnapshotFetch { client: &client, cache: &cache, snapshot: &snapshot }.required(&file).await?;
        }
        cache.set_ref(self.revision, &snapshot.commit)?;
        Ok(snapshot.folder.join(first))
    }

    /// What the model's headers say. No weights are downloaded.
    pub async fn outline(&self, hub: &Hub) -> Result<Gguf> {
        let cache = RepoCache::new(&hub.cache, self.repo);
        match self.cached(&cache) {
            Some(path) => Gguf::open(&path),
            None => Ok(self.remote(hub, &cache).await?.outline),
        }
    }

    fn cached(&self, cache: &RepoCache) -> Option<PathBuf> {
        let snapshot = cache.resolve(self.revision)?;
        let first = self.choose(&files_under(&snapshot.folder, "", MAX_DEPTH)).ok()?;
        part_names(&first).all(|file| snapshot.has(&file)).then(|| snapshot.folder.join(&first))
    }

    async fn remote(&self, hub: &Hub, cache: &RepoCache) -> Result<Remote> {
        if hub.offline {
            return Err(CheckpointError::Offline { repo: self.whole.to_owned(), cache: hub.cache.clone() });
        }
        let client = HubClient::new(hub, self.repo)?;
        let (commit, files) = client.list(self.revision).await?;
        let (first, mut headers) = (self.choose(&files)?, Vec::new());
        for file in part_names(&first) {
            headers.push(header(&client, &commit, &file).await?);
        }
        Ok(Remote { client, snapshot: cache.snapshot(&commit), first, outline: Gguf::outline(headers)? })
    }

    /// The first file of the model that it names among `files`.
    fn choose(&self, files: &[String]) -> Result<String> {
        let is_safe = |file: &&str| file.split('/').count() <= MAX_DEPTH + 1 && file.split('/').all(is_plain_name);
        let all = models(files.iter().map(String::as_str).filter(is_safe));
        let place = self.repo.to_owned();
        match &Vec::from_iter(all.iter().filter(|file| has_word(file, self.quant)))[..] {
            [file] => Ok(file.to_string()),
            [] => Err(CheckpointError::UnknownQuant { place, quant: self.quant.to_owned(), files: format!("{all:?}") }),
            several => Err(CheckpointError::SeveralModels { place, files: format!("{several:?}") }),
        }
    }
}

/// Whether `word` is a whole part of the file's name. `F16` is no part of `BF16`, nor `Q2_K` of `Q2_K_L`.
fn has_word(file: &str, word: &str) -> bool {
    let (name, word) = (file.rsplit('/').next().unwrap_or(file).to_lowercase(), word.to_lowercase());
    name.match_indices(&word).any(|(at, _)| {
        !name[..at].ends_with(char::is_alphanumeric)
            && !name[at + word.len()..].starts_with(|next: char| next.is_alphanumeric() || next == '_')
    })
}

/// The files in `folder` and in `depth` levels of folders under it. Each name starts with `prefix`.
fn files_under(folder: &Path, prefix: &str, depth: usize) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let files = entries.flat_map(|entry| {
        let name = format!("{prefix}{}", entry.file_name().to_string_lossy());
        if entry.path().is_dir() && depth > 0 {
            files_under(&entry.path(), &(name + "/"), depth - 1)
        } else {
            vec![name]
        }
    });
    files.collect()
}

/// Downloads `file` only as far as its header goes.
async fn header(client: &HubClient, commit: &str, file: &str) -> Result<Header> {
    let Lookup::Found(remote) = client.describe(commit, file).await? else {
        return Err(client.bad(file, "the repository does not have it"));
    };
    let (path, mut bytes) = (Path::new(&client.repo).join(file), Vec::new());
    let (mut response, mut needed) = (client.get(&remote, 0).await?.0, 0);
    loop {
        let chunk = response.chunk().await.map_err(|error| client.network(file, root_cause(&error)))?;
        bytes.extend_from_slice(chunk.as_deref().unwrap_or_default());
        if chunk.is_some() && bytes.len() < needed {
            continue;
        }
        match Header::parse(&path, &Bytes::copy_from_slice(&bytes)) {
            Err(CheckpointError::TruncatedHeader { .. }) if chunk.is_some() => needed = 2 * bytes.len(),
            Ok(header) => return remote.size.map_or(Ok(()), |size| header.check_length(size)).map(|()| header),
            error => return error,
        }
    }
}
