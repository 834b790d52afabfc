//! The secret that makes a process a member of the cluster.

/// Which end of a connection a proof is from, so that one end's proof cannot be reflected back to it.
#[derive(Clone, Copy)]
pub(crate) enum Side {
    Dialer,
    Listener,
}

/// Shared by a cluster's routers and workers. It never crosses the wire. The default is the empty secret, which anyone
/// can prove, so it is for loopback alone. It is serialized only into the pipe to a rank that this process starts.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct ClusterSecret {
    key: [u8; 32],
    empty: bool,
}

impl ClusterSecret {
    /// Derives the secret's key from `text`.
    pub fn new(text: &str) -> Self {
        Self { key: blake3::derive_key("baton cluster secret v1", text.as_bytes()), empty: text.is_empty() }
    }

    /// The text of a new random secret.
    pub fn generate() -> String {
        blake3::Hash::from_bytes(random_bytes()).to_hex().to_string()
    }

    /// Whether this is the empty secret, which anyone can prove.
    pub fn is_empty(&self) -> bool {
        self.empty
    }

    /// The token that a router sends to a worker's HTTP port. It gives no access to the other ports.
    pub fn link_token(&self) -> String {
        blake3::keyed_hash(&self.key, b"router link").to_hex().to_string()
    }

    /// Proves knowledge of the secret. The proof is valid only on the connection that `challenge` is unique to.
    pub(crate) fn proof(&self, side: Side, challenge: &[u8]) -> [u8; 32] {
        blake3::Hasher::new_keyed(&self.key).update(&[side as u8]).update(challenge).finalize().into()
    }

    /// Checks the other end's proof, in constant time.
    pub(crate) fn verify(&self, side: Side, challenge: &[u8], proof: [u8; 32]) -> std::io::Result<()> {
        if blake3::Hash::from_bytes(self.proof(side, challenge)) == proof {
            Ok(())
        } else {
            Err(std::io::Error::new(std::io::ErrorKind::PermissionDenied, "the cluster secrets differ"))
        }
    }
}

impl Default for ClusterSecret {
    fn default() -> Self {
        Self::new("")
    }
}

impl std::fmt::Debug for ClusterSecret {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("ClusterSecret(..)")
    }
}

pub(crate) fn random_bytes() -> [u8; 32] {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).expect("the system has a random number generator");
    bytes
}
