//! Brings one file's bytes into the cache: resumed, checked, and only then given their name.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::PathBuf;
use std::time::Duration;

use reqwest::Response;
use ring::digest::{Context, SHA256};

use super::cache::{RepoCache, create_parent, is_hex};
use super::client::{HubClient, RemoteFile, root_cause};
use super::progress::Progress;
use crate::error::{CheckpointError, Result};
use crate::json::MAX_TEXT_BYTES;

/// Attempts in a row that may fail without getting any further.
const MAX_STALLS: u32 = 3;
const RETRY_PAUSE: Duration = Duration::from_millis(250);

pub(super) async fn to_blob(client: &HubClient, cache: &RepoCache, remote: &RemoteFile) -> Result<()> {
    let blob = cache.blob(&remote.etag);
    let _lock = cache.lock(&remote.etag, &remote.name).await?;
    if blob.is_file() {
        return Ok(());
    }
    let mut partial = PartialFile::open(cache.blob(&format!("{}.incomplete", remote.etag))).await?;
    let mut progress = Progress::new(&client.repo, &remote.name, remote.size);
    let resumed = partial.len > 0;
    receive_all(client, remote, &mut partial, &mut progress).await?;
    if resumed && partial.damage(remote).is_some() {
        // What an earlier run left may be at fault, rather than the server.
        partial.clear()?;
        receive_all(client, remote, &mut partial, &mut progress).await?;
    }
    if let Some(problem) = partial.damage(remote) {
        partial.clear()?;
        return Err(client.bad(&remote.name, problem));
    }
    let PartialFile { path, file, .. } = partial;
    let synced = tokio::task::spawn_blocking(move || file.sync_all()).await.unwrap_or_else(|error| Err(error.into()));
    synced.and_then(|()| fs::rename(&path, &blob)).map_err(CheckpointError::io(&blob))?;
    progress.finish();
    Ok(())
}

async fn receive_all(
    client: &HubClient,
    remote: &RemoteFile,
    partial: &mut PartialFile,
    progress: &mut Progress,
) -> Result<()> {
    let (mut furthest, mut stalls) = (partial.len, 0);
    while remote.size.is_none_or(|size| partial.len < size) {
        // The client has retried a call that fails. What is retried here is a body that breaks off.
        let (response, offset) = client.get(remote, partial.len).await?;
        if offset != partial.len {
            partial.clear()?;
        }
        match receive(client, remote, response, partial, progress).await {
            Err(error @ CheckpointError::Network { .. }) => {
                stalls = if partial.len > furthest { 0 } else { stalls + 1 };
                furthest = furthest.max(partial.len);
                if stalls == MAX_STALLS {
                    return Err(error);
                }
                tokio::time::sleep(RETRY_PAUSE * stalls).await;
            }
            result => return result,
        }
    }
    Ok(())
}

async fn receive(
    client: &HubClient,
    remote: &RemoteFile,
    mut response: Response,
    partial: &mut PartialFile,
    progress: &mut Progress,
) -> Result<()> {
    let limit =
        if [".safetensors", ".gguf"].iter().any(|end| remote.name.ends_with(end)) { u64::MAX } else { MAX_TEXT_BYTES };
    let limit = limit.min(remote.size.unwrap_or(u64::MAX));
    progress.start_at(partial.len);
    while let Some(chunk) = response.chunk().await.map_err(|error| client.network(&remote.name, root_cause(&error)))? {
        if partial.len + chunk.len() as u64 > limit {
            partial.clear()?;
            return Err(client.bad(&remote.name, format!("it is longer than {limit} bytes")));
        }
        partial.append(&chunk)?;
        progress.advance_to(partial.len);
    }
    Ok(())
}

/// An unfinished file, with the digest of what it holds.
struct PartialFile {
    path: PathBuf,
    file: File,
    len: u64,
    digest: Context,
}

impl PartialFile {
    async fn open(path: PathBuf) -> Result<PartialFile> {
        create_parent(&path)?;
        let file = File::options().create(true).read(true).append(true).open(&path);
        let mut file = file.map_err(CheckpointError::io(&path))?;
        let (mut len, mut digest, mut buffer) = (0, Context::new(&SHA256), vec![0; 1 << 20]);
        loop {
            let count = file.read(&mut buffer).map_err(CheckpointError::io(&path))?;
            if count == 0 {
                return Ok(PartialFile { path, file, len, digest });
            }
            digest.update(&buffer[..count]);
            len += count as u64;
            // Gigabytes may be waiting, and the caller must stay able to cancel.
            tokio::task::yield_now().await;
        }
    }

    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.digest.update(bytes);
        self.len += bytes.len() as u64;
        self.file.write_all(bytes).map_err(CheckpointError::io(&self.path))
    }

    fn clear(&mut self) -> Result<()> {
        (self.len, self.digest) = (0, Context::new(&SHA256));
        self.file.set_len(0).map_err(CheckpointError::io(&self.path))
    }

    /// How the bytes differ from what the hub promised.
    fn damage(&self, remote: &RemoteFile) -> Option<String> {
        if let Some(size) = remote.size.filter(|&size| size != self.len) {
            return Some(format!("it has {} bytes, not {size}; try again", self.len));
        }
        let found: String = self.digest.clone().finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        (is_hex(&remote.etag, 64) && found != remote.etag)
            .then(|| format!("its SHA-256 is {found}, not {}; try again", remote.etag))
    }
}
