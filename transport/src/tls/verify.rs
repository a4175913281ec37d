//! Certificate checks. Go accepts a self-signed certificate that is itself the configured authority, which is
//! what `openssl req -x509` makes. webpki refuses an authority as a peer, so that one case is let through.

use std::sync::Arc;

use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::{DigitallySignedStruct, DistinguishedName, Error, RootCertStore, SignatureScheme};

type Roots = Vec<CertificateDer<'static>>;

fn store(roots: &Roots) -> Arc<RootCertStore> {
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(roots.iter().cloned());
    store.into()
}

/// webpki checks the dates before it raises this error.
fn is_configured_authority(error: &Error, peer: &CertificateDer<'_>, roots: &Roots) -> bool {
    format!("{error:?}").contains("CaUsedAsEndEntity") && roots.iter().any(|root| **root == **peer)
}

macro_rules! signature_checks {
    () => {
        signature_checks!(verify_tls12_signature);
        signature_checks!(verify_tls13_signature);

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            self.provider.signature_verification_algorithms.supported_schemes()
        }
    };
    ($name:ident) => {
        fn $name(
            &self,
            message: &[u8],
            peer: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            rustls::crypto::$name(message, peer, signature, &self.provider.signature_verification_algorithms)
        }
    };
}

#[derive(Debug)]
pub(super) struct ServerVerifier {
    /// `None` is `insecure_skip_verify`.
    trusted: Option<(Arc<WebPkiServerVerifier>, Roots)>,
    provider: Arc<CryptoProvider>,
}

impl ServerVerifier {
    pub fn new(roots: Option<Roots>, provider: Arc<CryptoProvider>) -> Result<Self, String> {
        let trusted = roots.map(|roots| {
            let webpki = WebPkiServerVerifier::builder_with_provider(store(&roots), provider.clone()).build();
            webpki.map(|webpki| (webpki, roots)).map_err(|_| {
                "no certificate authority is known: set tls.ca_file, or install the system's certificates"
            })
        });
        Ok(Self { trusted: trusted.transpose()?, provider })
    }
}

impl ServerCertVerifier for ServerVerifier {
    fn verify_server_cert(
        &self,
        peer: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let Some((webpki, roots)) = &self.trusted else { return Ok(ServerCertVerified::assertion()) };
        match webpki.verify_server_cert(peer, intermediates, name, ocsp, now) {
            Err(error) if is_configured_authority(&error, peer, roots) => {
                rustls::client::verify_server_name(&ParsedCertificate::try_from(peer)?, name)?;
                Ok(ServerCertVerified::assertion())
            }
            verdict => verdict,
        }
    }

    signature_checks!();
}

#[derive(Debug)]
pub(super) struct ClientVerifier {
    webpki: Arc<dyn ClientCertVerifier>,
    roots: Roots,
    provider: Arc<CryptoProvider>,
}

impl ClientVerifier {
    pub fn new(roots: Roots, provider: Arc<CryptoProvider>) -> Result<Self, String> {
        let webpki = WebPkiClientVerifier::builder_with_provider(store(&roots), provider.clone()).build();
        Ok(Self { webpki: webpki.map_err(|error| format!("tls.client_ca_file: {error}"))?, roots, provider })
    }
}

impl ClientCertVerifier for ClientVerifier {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.webpki.root_hint_subjects()
    }

    fn verify_client_cert(
        &self,
        peer: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        match self.webpki.verify_client_cert(peer, intermediates, now) {
            Err(error) if is_configured_authority(&error, peer, &self.roots) => {
                Ok(ClientCertVerified::assertion())
            }
            verdict => verdict,
        }
    }

    signature_checks!();
}
