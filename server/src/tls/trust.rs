//! Which certificates a router or a command accepts of a server.

use std::path::Path;
use std::sync::{Arc, LazyLock};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{Resumption, WebPkiServerVerifier, verify_server_name};
use rustls::crypto::{verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use rustls_platform_verifier::Verifier;

use super::reloaded::Reloaded;
use super::{HTTP_1, certificates, provider};

/// They are loaded at the first handshake, so plain HTTP works on a machine that has none.
static SYSTEM_AUTHORITIES: LazyLock<Result<Verifier, Error>> = LazyLock::new(|| Verifier::new(provider()));

/// The authorities that a client trusts. The default is the system's.
#[derive(Clone, Debug, Default)]
pub struct Trust {
    authorities: Option<Arc<Reloaded<Authorities>>>,
    /// The name that the certificate must have, in place of the URL's host.
    name: Option<ServerName<'static>>,
}

struct Authorities {
    certificates: Vec<CertificateDer<'static>>,
    verifier: Arc<WebPkiServerVerifier>,
}

impl Authorities {
    fn parse(files: &[String]) -> Result<Self, String> {
        let (certificates, mut roots) = (certificates(&files[0])?, RootCertStore::empty());
        roots.add_parsable_certificates(certificates.iter().cloned());
        let verifier = WebPkiServerVerifier::builder_with_provider(roots.into(), provider()).build();
        Ok(Self { certificates, verifier: verifier.map_err(|error| error.to_string())? })
    }
}

impl Trust {
    /// Trusts only the certificates in a PEM file, or the system's authorities if there is none.
    pub fn load(file: Option<&Path>) -> Result<Self, String> {
        let authorities = file.map(|file| Reloaded::new([file], Authorities::parse)).transpose()?;
        Ok(Self { authorities: authorities.map(Arc::new), name: None })
    }

    /// The same, for a server that is dialled at one of the addresses of `host`.
    pub fn expecting(&self, host: &str) -> Self {
        Self { name: ServerName::try_from(host.to_owned()).ok(), ..self.clone() }
    }

    /// The settings of a client that checks servers in this way.
    pub fn client_config(&self) -> ClientConfig {
        let builder = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
        let builder = builder.expect("the provider has the default versions").dangerous();
        let mut config = builder.with_custom_certificate_verifier(Arc::new(self.clone())).with_no_client_auth();
        // A resumed session would outlive the authority that vouched for it.
        (config.resumption, config.alpn_protocols) = (Resumption::disabled(), vec![HTTP_1.into()]);
        config
    }
}

impl ServerCertVerifier for Trust {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        host: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let name = self.name.as_ref().unwrap_or(host);
        let Some(authorities) = self.authorities.as_ref().map(|authorities| authorities.get()) else {
            return SYSTEM_AUTHORITIES.as_ref().map_err(Error::clone)?.verify_server_cert(own, chain, name, ocsp, now);
        };
        match authorities.verifier.verify_server_cert(own, chain, name, ocsp, now) {
            // `openssl req -x509` marks a self-signed certificate as an authority's, which a server may not use as its
            // own. It is accepted if it is in the file itself. Its dates have been checked by now.
            Err(Error::InvalidCertificate(CertificateError::Other(_))) if authorities.certificates.contains(own) => {
                verify_server_name(&ParsedCertificate::try_from(own)?, name).map(|()| ServerCertVerified::assertion())
            }
            result => result,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &provider().signature_verification_algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &provider().signature_verification_algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        provider().signature_verification_algorithms.supported_schemes()
    }
}
