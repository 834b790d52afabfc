//! Where the cluster secret comes from.

use std::fs::{self, DirBuilder, File};
use std::io::{ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use baton_server::Keys;
use baton_transfer::ClusterSecret;

const MIN_BYTES: usize = 16;
const MAX_BYTES: usize = 4096;

/// The flag, and the environment variable behind it.
#[derive(Clone, Debug, clap::Args)]
pub struct SecretFlags {
    /// File holding the secret that routers and workers prove to each other. Without it, BATON_CLUSTER_SECRET is read.
    /// A worker needs one to bind anything but loopback
    #[arg(long, value_name = "FILE")]
    pub cluster_secret_file: Option<PathBuf>,
}

impl SecretFlags {
    /// Refuses to listen beyond this machine with no secret.
    pub fn check_host(secret: &ClusterSecret, host: std::net::IpAddr) -> anyhow::Result<()> {
        anyhow::ensure!(
            host.is_loopback() || !secret.is_empty(),
            "--host {host} is open to other machines, so it needs a cluster secret: give every worker and router the \
             same --cluster-secret-file"
        );
        Ok(())
    }

    /// The cluster secret for a process that has `keys`. A peer with the secret bypasses the keys, so with keys it must
    /// not be empty. If none was `given`, all of this user's processes on this machine share a generated one.
    pub fn for_keys(keys: &Keys, given: ClusterSecret) -> ClusterSecret {
        if keys.is_empty() || !given.is_empty() {
            return given;
        }
        let state = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
        let state =
            state.or_else(|| Some(std::env::home_dir()?.join(".local/state"))).context("there is no home folder");
        state.and_then(|state| user_secret(&state.join("baton"))).unwrap_or_else(|error| {
            tracing::warn!("no router or worker can join this process without --cluster-secret-file: {error:#}");
            ClusterSecret::new(&ClusterSecret::generate())
        })
    }

    /// The variable that holds the secret's text.
    pub const VARIABLE: &str = "BATON_CLUSTER_SECRET";

    /// The secret, which is empty if none was given.
    pub fn load(&self) -> anyhow::Result<ClusterSecret> {
        match (&self.cluster_secret_file, std::env::var_os(Self::VARIABLE)) {
            (Some(path), _) => from_file(path).with_context(|| format!("cannot use the cluster secret in {path:?}")),
            (None, Some(text)) if !text.is_empty() => {
                parse(text.as_encoded_bytes()).with_context(|| format!("cannot use {}", Self::VARIABLE))
            }
            (None, _) => Ok(ClusterSecret::default()),
        }
    }
}

/// The user's own secret in `folder`. The first process that needs it creates it.
fn user_secret(folder: &Path) -> anyhow::Result<ClusterSecret> {
    let path = folder.join("cluster-secret");
    let load = || {
        if !path.exists() {
            DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
            // A link never replaces a file, so processes that start together all get the first one's.
            let draft = folder.join(ClusterSecret::generate());
            let mut file = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
            let written = file.write_all(ClusterSecret::generate().as_bytes()).and_then(|()| file.sync_all());
            let linked = written.and_then(|()| fs::hard_link(&draft, &path));
            fs::remove_file(draft)?;
            linked.or_else(|error| if error.kind() == ErrorKind::AlreadyExists { Ok(()) } else { Err(error) })?;
        }
        // SAFETY: it takes no arguments and cannot fail.
        let (file, user) = (path.metadata()?, unsafe { libc::geteuid() });
        ensure!(file.uid() == user && file.mode() & 0o077 == 0, "it is open to other users");
        from_file(&path)
    };
    load().with_context(|| format!("cannot use {path:?}"))
}

fn from_file(path: &Path) -> anyhow::Result<ClusterSecret> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    parse(&bytes)
}

/// Reads a secret. White space around it, which editors add, is not part of it.
fn parse(bytes: &[u8]) -> anyhow::Result<ClusterSecret> {
    ensure!(bytes.len() <= MAX_BYTES, "it is longer than {MAX_BYTES} bytes");
    let text = baton_text::decode(bytes).context("it is not UTF-8 text")?;
    let text = text.trim();
    ensure!(
        text.len() >= MIN_BYTES,
        "it has {} bytes, and needs at least {MIN_BYTES}; `openssl rand -hex 32` makes a good one",
        text.len()
    );
    Ok(ClusterSecret::new(text))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_reads_the_same_however_its_file_was_saved() {
        let token = |text: &str| parse(text.as_bytes()).unwrap().link_token();
        assert_eq!(token("\u{feff}\r\n0123456789abcdef \r\n\r\n"), token("0123456789abcdef"));
        assert_ne!(token("0123456789abcdeF"), token("0123456789abcdef"));
    }

    #[test]
    fn a_secret_in_utf16_is_the_same_secret() {
        let bytes: Vec<u8> = "\u{feff}0123456789abcdef\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(parse(&bytes).unwrap().link_token(), parse(b"0123456789abcdef").unwrap().link_token());
    }

    #[test]
    fn a_users_processes_share_one_secret_while_it_is_private() {
        let state = tempfile::tempdir().unwrap();
        let folder = state.path().join("baton");
        let tokens = std::thread::scope(|scope| {
            [(); 8].map(|()| scope.spawn(|| user_secret(&folder).unwrap().link_token())).map(|it| it.join().unwrap())
        });
        assert!(tokens.iter().all(|token| *token == tokens[0]) && tokens[0] != ClusterSecret::default().link_token());
        let open = std::os::unix::fs::PermissionsExt::from_mode(0o644);
        fs::set_permissions(folder.join("cluster-secret"), open).unwrap();
        assert!(format!("{:#}", user_secret(&folder).unwrap_err()).contains("open to other users"));
    }

    #[test]
    fn an_empty_or_short_secret_is_refused() {
        assert!(parse(b"\n").is_err());
        assert!(parse(b"hunter2").unwrap_err().to_string().contains("at least 16"));
    }
}
