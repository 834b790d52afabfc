//! TLS on an HTTP port, and on the connections that are made to one. Files are read again when they change, and a
//! connection keeps the certificate that it began with.

mod reloaded;
mod trust;

use std::path::Path;
use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use rustls::{Error, ServerConfig};
use tokio_rustls::TlsAcceptor;

use self::reloaded::Reloaded;
pub use self::trust::Trust;

const HTTP_1: &[u8] = b"http/1.1";

/// The process's provider of cryptography.
fn provider() -> Arc<CryptoProvider> {
    // An error here means that the process has a provider already, and any will do.
    #[allow(deprecated, reason = "ring is the provider that builds with only a C compiler")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    Arc::clone(CryptoProvider::get_default().expect("there is one now"))
}

fn certificates(pem: &str) -> Result<Vec<CertificateDer<'static>>, String> {
    let all: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem.as_bytes()).collect();
    // The parser's own error may quote a line of a key.
    all.ok().filter(|all| !all.is_empty()).ok_or_else(|| "there is no whole certificate in PEM form".into())
}

/// A server's certificate and key.
#[derive(Clone)]
pub struct ServerTls(pub(crate) TlsAcceptor);

impl ServerTls {
    /// Reads a chain of certificates, with the server's own first, and its key. They may be in one file.
    pub fn load(chain: &Path, key: Option<&Path>) -> Result<Self, String> {
        let identity = Reloaded::new([chain].into_iter().chain(key), identity)?;
        let builder = ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
        let builder = builder.map_err(|error| error.to_string())?.with_no_client_auth();
        let mut config = builder.with_cert_resolver(Arc::new(identity));
        config.alpn_protocols = vec![HTTP_1.into()];
        Ok(Self(Arc::new(config).into()))
    }
}

fn identity(files: &[String]) -> Result<CertifiedKey, String> {
    let (chain, key) = (certificates(&files[0])?, &files[files.len() - 1]);
    if key.contains("ENCRYPTED") {
        return Err("the key is encrypted; `openssl pkey -in KEY -out PLAIN` decrypts it".into());
    }
    let key = PrivateKeyDer::from_pem_slice(key.as_bytes()).map_err(|_| "there is no private key in PEM form")?;
    CertifiedKey::from_der(chain, key, &provider()).map_err(|error| match error {
        Error::InconsistentKeys(_) => "the key does not belong to the first certificate".into(),
        other => other.to_string(),
    })
}

impl ResolvesServerCert for Reloaded<CertifiedKey> {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.get())
    }
}
