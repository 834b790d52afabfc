//! QUIC endpoints whose identity is the cluster secret, not a certificate.
//!
//! Each endpoint generates a self-signed certificate, which nobody verifies. Instead each end proves the secret over a
//! value exported from the TLS session (channel binding). A machine in the middle has two sessions, so it cannot relay
//! a proof.

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use quinn::crypto::rustls::QuicClientConfig;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::WebPkiSupportedAlgorithms;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::{DigitallySignedStruct, SignatureScheme};

pub const SERVER_NAME: &str = "baton";
/// The most rooms or pipes that one peer may have open.
const MAX_STREAMS: u32 = 4096;
/// The largest packet for pages, where the path allows it. Ten packets go to the kernel at once, and must fit in 64
/// KiB.
const MAX_PAGE_PACKET_BYTES: u16 = 6500;
/// The receive window of each stream, and the size of the socket's buffers as far as the system allows.
const PAGE_WINDOW_BYTES: u32 = 4 << 20;

/// What an endpoint is tuned for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Traffic {
    Messages,
    Pages,
}

pub fn bind(address: SocketAddr, idle_timeout: Duration, traffic: Traffic) -> io::Result<quinn::Endpoint> {
    let mut transport = quinn::TransportConfig::default();
    transport
        .max_idle_timeout(Some(idle_timeout.try_into().map_err(io::Error::other)?))
        .keep_alive_interval(Some(idle_timeout / 4))
        .initial_rtt(Duration::from_millis(10))
        .max_concurrent_bidi_streams(1u32.into())
        .max_concurrent_uni_streams(0u32.into())
        .datagram_receive_buffer_size(None);
    let (socket, mut config) = (UdpSocket::bind(address)?, quinn::EndpointConfig::default());
    if traffic == Traffic::Pages {
        tune_for_pages(&socket, &mut config, &mut transport);
    }
    let transport = Arc::new(transport);

    let identity = rcgen::generate_simple_self_signed([SERVER_NAME.to_owned()]).map_err(io::Error::other)?;
    let key = PrivatePkcs8KeyDer::from(identity.signing_key.serialize_der());
    let mut server =
        quinn::ServerConfig::with_single_cert(vec![identity.cert.into()], key.into()).map_err(io::Error::other)?;
    server.transport_config(Arc::clone(&transport));

    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds with a C compiler alone")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let verifier = Arc::new(AnyCertificate(provider.signature_verification_algorithms));
    let tls = rustls::ClientConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&rustls::version::TLS13])
        .map_err(io::Error::other)?
        .dangerous()
        .with_custom_certificate_verifier(verifier)
        .with_no_client_auth();
    let mut client = quinn::ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls).map_err(io::Error::other)?));
    client.transport_config(transport);

    let mut endpoint = quinn::Endpoint::new(config, Some(server), socket, Arc::new(quinn::TokioRuntime))?;
    endpoint.set_default_client_config(client);
    Ok(endpoint)
}

fn tune_for_pages(socket: &UdpSocket, endpoint: &mut quinn::EndpointConfig, transport: &mut quinn::TransportConfig) {
    let socket = socket2::SockRef::from(socket);
    // Smaller buffers only cost speed.
    let _ = socket.set_recv_buffer_size(PAGE_WINDOW_BYTES as usize);
    let _ = socket.set_send_buffer_size(PAGE_WINDOW_BYTES as usize);
    endpoint.max_udp_payload_size(MAX_PAGE_PACKET_BYTES).expect("QUIC allows up to 65,527 bytes");
    let mut discovery = quinn::MtuDiscoveryConfig::default();
    discovery.upper_bound(MAX_PAGE_PACKET_BYTES);
    transport
        .mtu_discovery_config(Some(discovery))
        .stream_receive_window(PAGE_WINDOW_BYTES.into())
        // Enough for many streams at once, so that a small transfer need not wait for large ones to drain.
        .send_window(16 * u64::from(PAGE_WINDOW_BYTES));
}

/// The channel binding: a value that only the two ends of this TLS session share.
pub fn channel_binding(connection: &quinn::Connection) -> io::Result<[u8; 32]> {
    let mut value = [0; 32];
    let exported = connection.export_keying_material(&mut value, b"baton cluster membership", b"");
    exported.map(|()| value).map_err(|_| io::Error::other("the TLS session has no keys"))
}

/// Lets a peer that has proved the secret open streams. Until then it has one, for its hello.
pub fn allow_streams(connection: &quinn::Connection) {
    connection.set_max_concurrent_bi_streams(MAX_STREAMS.into());
}

#[derive(Debug)]
struct AnyCertificate(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        rustls::crypto::verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        rustls::crypto::verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
