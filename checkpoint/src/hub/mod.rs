//! Fetches a model from a Hugging Face hub into the cache that the hub's own tools use.

mod cache;
mod client;
mod download;
mod gguf;
mod progress;
mod retry;

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use crate::card::{CONFIG, OPTIONAL_FILES};
use crate::error::{CheckpointError, Result};
use crate::gguf::files::EXTENSION;
use crate::json::Object;
use crate::tokenizer::{TIKTOKEN, TOKENIZER};
use crate::weights::{INDEX, MODELOPT_CONFIG, PYTORCH, SINGLE, is_plain_name, shard_names, with_modelopt_config};
use crate::{Checkpoint, Files};
use cache::{RepoCache, Snapshot};
use client::{HubClient, Lookup};

/// Refuses a `config.json` whose model cannot be served.
pub type ConfigCheck = fn(Object) -> std::result::Result<(), CheckpointError>;

/// Where models come from and where they are kept. It has no `Debug`, because of the token.
#[derive(Clone)]
pub struct Hub {
    /// The hub's URL.
    pub endpoint: String,
    /// The folder that holds the `models--OWNER--NAME` folders.
    pub cache: PathBuf,
    /// Sent to the hub, and to no host that it redirects to.
    pub token: Option<String>,
    /// Use the cache alone.
    pub offline: bool,
    /// How long the hub may stay silent.
    pub timeout: Duration,
    /// Applied before any weights are downloaded.
    pub check_config: ConfigCheck,
}

impl Hub {
    /// Follows the `HF_*` variables and the token file, as `huggingface_hub` does.
    pub fn from_env(check_config: ConfigCheck) -> Hub {
        Hub::from_variables(|name| env::var(name).ok(), check_config)
    }

    fn from_variables(lookup: impl Fn(&str) -> Option<String>, check_config: ConfigCheck) -> Hub {
        let variable = |name: &str| lookup(name).filter(|value| !value.is_empty());
        let user_home = env::home_dir().unwrap_or_default();
        let path = |name: &str| {
            variable(name).map(|path| path.strip_prefix("~/").map_or((&path).into(), |rest| user_home.join(rest)))
        };
        let home = path("HF_HOME")
            .unwrap_or_else(|| path("XDG_CACHE_HOME").unwrap_or_else(|| user_home.join(".cache")).join("huggingface"));
        let token_file = path("HF_TOKEN_PATH").unwrap_or_else(|| home.join("token"));
        let token = variable("HF_TOKEN").map(String::into_bytes).or_else(|| fs::read(token_file).ok());
        let token = token.and_then(|bytes| baton_text::decode(&bytes));
        let is_on = |value: String| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str());
        let timeout = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse::<u32>().ok());
        Hub {
            endpoint: variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned()),
            cache: path("HF_HUB_CACHE").unwrap_or_else(|| home.join("hub")),
            token: token.map(|it| it.trim().to_owned()).filter(|it| !it.is_empty()),
            offline: variable("HF_HUB_OFFLINE").is_some_and(is_on),
            timeout: Duration::from_secs(timeout.unwrap_or(30).into()),
            check_config,
        }
    }

    /// The cached folder of `owner/name[@revision]`, or the GGUF file of `owner/name:quant[@revision]`. The network is
    /// used only if something is missing.
    pub async fn fetch(&self, name: &str) -> std::result::Result<PathBuf, CheckpointError> {
        if let Some(name) = gguf_name(name) {
            return name.fetch(self).await;
        }
        let (repo, revision) = split_name(name)?;
        let cache = RepoCache::new(&self.cache, repo);
        let cached = cache.resolve(revision).filter(has_required_files);
        // Another tool may have fetched the weights without ever asking for, say, the chat template.
        let is_complete = |snapshot: &Snapshot| OPTIONAL_FILES.iter().all(|file| snapshot.is_cached_or_absent(file));
        match cached {
            Some(snapshot) if self.offline || is_complete(&snapshot) => Ok(snapshot.folder),
            None if self.offline => Err(CheckpointError::Offline { repo: name.to_owned(), cache: self.cache.clone() }),
            Some(snapshot) => {
                SnapshotFetch { client: &HubClient::new(self, repo)?, cache: &cache, snapshot: &snapshot }
                    .complete()
                    .await?;
                Ok(snapshot.folder)
            }
            None => fetch_snapshot(&HubClient::new(self, repo)?, &cache, revision, self.check_config).await,
        }
    }

    /// The checkpoint of `owner/name:quant[@revision]`, whose tensors may be only listed. Any other name gives `None`.
    pub async fn fetch_gguf_headers(&self, name: &str) -> std::result::Result<Option<Checkpoint>, CheckpointError> {
        let Some(name) = gguf_name(name) else { return Ok(None) };
        Ok(Some(Checkpoint(Files::Gguf(name.outline(self).await?.into()))))
    }

    /// A cached folder that has the config of `owner/name[@revision]`. Nothing else is downloaded.
    pub async fn fetch_config(&self, name: &str) -> std::result::Result<PathBuf, CheckpointError> {
        let (repo, revision) = split_name(name)?;
        let cache = RepoCache::new(&self.cache, repo);
        match cache.resolve(revision).filter(|snapshot| snapshot.has(CONFIG)) {
            Some(snapshot) => Ok(snapshot.folder),
            None if self.offline => Err(CheckpointError::Offline { repo: name.to_owned(), cache: self.cache.clone() }),
            None => {
                let client = HubClient::new(self, repo)?;
                let snapshot = cache.snapshot(&client.resolve(revision).await?);
                SnapshotFetch { client: &client, cache: &cache, snapshot: &snapshot }.config().await?;
                Ok(snapshot.folder)
            }
        }
    }
}

/// The repository and the revision.
fn split_name(name: &str) -> Result<(&str, &str)> {
    let (repo, revision) = name.split_once('@').unwrap_or((name, "main"));
    // `models/x.gguf` is a mistyped path, and is not sent to the hub.
    if !is_valid_name(repo, revision) || name.ends_with(EXTENSION) {
        return Err(CheckpointError::NoFolder(name.into()));
    }
    Ok((repo, revision))
}

fn gguf_name(whole: &str) -> Option<gguf::Name<'_>> {
    let (model, revision) = whole.split_once('@').unwrap_or((whole, "main"));
    let (repo, quant) = model.split_once(':')?;
    (is_valid_name(repo, revision) && is_plain_name(quant)).then_some(gguf::Name { whole, repo, revision, quant })
}

fn is_valid_name(repo: &str, revision: &str) -> bool {
    repo.split('/').count() == 2 && repo.split('/').chain(revision.split('/')).all(is_plain_name)
}

fn has_required_files(snapshot: &Snapshot) -> bool {
    let has_shards =
        || shard_names(&snapshot.folder.join(INDEX)).is_ok_and(|shards| shards.iter().all(|it| snapshot.has(it)));
    snapshot.has(CONFIG)
        && (snapshot.has(TOKENIZER) || snapshot.has(TIKTOKEN))
        && (snapshot.has(SINGLE) || has_shards())
}

/// Small files come first, so that a model that cannot be served is refused before its weights are fetched.
async fn fetch_snapshot(
    client: &HubClient,
    cache: &RepoCache,
    revision: &str,
    check_config: ConfigCheck,
) -> Result<PathBuf> {
    // The rest is fetched by commit, so that a push meanwhile cannot mix two versions.
    let commit = client.resolve(revision).await?;
    let snapshot = cache.snapshot(&commit);
    let fetch = SnapshotFetch { client, cache, snapshot: &snapshot };
    fetch.config().await?;
    check_config(with_modelopt_config(&snapshot.folder, Object::read(&snapshot.folder.join(CONFIG))?)?)?;
    if !fetch.optional(TOKENIZER).await? && !fetch.optional(TIKTOKEN).await? {
        return Err(client.missing(TOKENIZER));
    }
    for file in OPTIONAL_FILES {
        fetch.optional(file).await?;
    }
    fetch.weights().await?;
    cache.set_ref(revision, &commit)?;
    Ok(snapshot.folder)
}

/// Fills one snapshot.
struct SnapshotFetch<'a> {
    client: &'a HubClient,
    cache: &'a RepoCache,
    snapshot: &'a Snapshot,
}

impl SnapshotFetch<'_> {
    /// Fetches `file` if the repository has it, and says whether it does. A `.no_exist` mark is ignored, since a wrong
    /// one may be why the cached model is incomplete.
    async fn optional(&self, file: &str) -> Result<bool> {
        if !self.snapshot.has(file) {
            self.settle(file, self.client.describe(&self.snapshot.commit, file).await?).await?;
        }
        Ok(self.snapshot.has(file))
    }

    async fn settle(&self, file: &str, lookup: Lookup) -> Result<()> {
        match lookup {
            Lookup::Found(remote) => {
                download::to_blob(self.client, self.cache, &remote).await?;
                self.snapshot.link(file, &remote.etag)?;
            }
            Lookup::Absent => self.snapshot.mark_absent(file),
            Lookup::NotFound => {}
        }
        Ok(())
    }

    /// Adds the optional files of a commit whose weights are cached. If the hub cannot say which there are, the snapshot
    /// is used as it is. A file that is known to exist must be fetched, because it may change answers.
    async fn complete(&self) -> Result<()> {
        let look_up = async {
            let (commit, mut lookups) = (self.client.resolve(&self.snapshot.commit).await?, Vec::new());
            for file in OPTIONAL_FILES.into_iter().filter(|file| !self.snapshot.is_cached_or_absent(file)) {
                lookups.push((file, self.client.describe(&commit, file).await?));
            }
            Ok(lookups)
        };
        let lookups = look_up.await.unwrap_or_else(|error: CheckpointError| {
            progress::print_line(format_args!("Using {} as it is cached ({error})", self.client.repo));
            Vec::new()
        });
        for (file, lookup) in lookups {
            self.settle(file, lookup).await?;
        }
        Ok(())
    }

    async fn required(&self, file: &str) -> Result<()> {
        if self.optional(file).await? { Ok(()) } else { Err(self.client.missing(file)) }
    }

    /// `config.json` comes last, so that a snapshot that has it has the other too.
    async fn config(&self) -> Result<()> {
        self.optional(MODELOPT_CONFIG).await?;
        self.required(CONFIG).await
    }

    async fn weights(&self) -> Result<()> {
        if self.optional(SINGLE).await? {
            return Ok(());
        }
        if self.optional(INDEX).await? {
            for shard in shard_names(&self.snapshot.folder.join(INDEX))? {
                self.required(&shard).await?;
            }
            return Ok(());
        }
        for file in ["pytorch_model.bin", "pytorch_model.bin.index.json"] {
            if let Lookup::Found(_) = self.client.describe(&self.snapshot.commit, file).await? {
                return Err(CheckpointError::ForeignFormat { place: self.client.repo.clone(), format: PYTORCH });
            }
        }
        Err(self.client.missing(SINGLE))
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    fn hub_with(variables: &[(&str, &str)]) -> Hub {
        Hub::from_variables(
            |name| variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.to_string()),
            |_| Ok(()),
        )
    }

    #[test]
    fn the_most_specific_variable_places_the_cache() {
        let variables = [("HF_HUB_CACHE", "/a"), ("HF_HOME", "/b"), ("XDG_CACHE_HOME", "/c")];
        for (skipped, expected) in ["/a", "/b/hub", "/c/huggingface/hub"].into_iter().enumerate() {
            assert_eq!(hub_with(&variables[skipped..]).cache, Path::new(expected));
        }
    }

    #[test]
    fn the_token_comes_from_the_variable_or_else_from_its_file() {
        let folder = tempfile::tempdir().unwrap();
        let home = ("HF_HOME", folder.path().to_str().unwrap());
        assert_eq!(hub_with(&[home]).token, None);
        fs::write(folder.path().join("token"), "\u{feff}from-file\r\n").unwrap();
        assert_eq!(hub_with(&[home, ("HF_TOKEN", "")]).token.unwrap(), "from-file");
        assert_eq!(hub_with(&[home, ("HF_TOKEN", "from-variable")]).token.unwrap(), "from-variable");
    }

    #[test]
    fn offline_mode_needs_a_true_value() {
        for (value, offline) in [("1", true), ("True", true), ("0", false), ("", false)] {
            assert_eq!(hub_with(&[("HF_HOME", "/nonexistent"), ("HF_HUB_OFFLINE", value)]).offline, offline);
        }
    }
}
