//! What `sslmode` asks of the server's certificate.

use std::{path::PathBuf, sync::Arc};

use rustls::{
    ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor,
    },
    crypto::{self, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, ServerName, UnixTime, pem::PemObject},
    server::ParsedCertificate,
};
use rustls_platform_verifier::Verifier;
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::types::error::{Error, ErrorKind, Result};

pub(super) struct Security {
    pub check: Check,
    pub root_file: Option<PathBuf>,
}

pub(super) enum Check {
    /// The issuer if the host gave a root, and otherwise nothing.
    IssuerIfKnown,
    Issuer,
    IssuerAndName,
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidConfig, message)
}

/// Reads files, so it belongs on a blocking thread.
pub(super) fn connector(security: &Security, mut pems: Vec<Vec<u8>>) -> Result<MakeRustlsConnect> {
    if let Some(path) = &security.root_file {
        pems.push(std::fs::read(path).map_err(|error| {
            invalid(format!("can't read {} ({error}); correct `sslrootcert`", path.display()))
        })?);
    }
    let mut roots = Vec::new();
    for pem in &pems {
        let parsed: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem).collect();
        roots.extend(parsed.ok().filter(|found| !found.is_empty()).ok_or_else(|| {
            invalid("the database's root certificate is not PEM; give its BEGIN CERTIFICATE text")
        })?);
    }
    let unusable = |error: rustls::Error| {
        invalid(format!("can't set up TLS to the database ({error}); check the root certificates"))
    };
    // Named here, since a process may have no default provider, or two to choose from.
    let provider = Arc::new(crypto::aws_lc_rs::default_provider());
    let mut issuers = RootCertStore::empty();
    roots.into_iter().try_for_each(|root| issuers.add(root)).map_err(unusable)?;
    let verifier: Arc<dyn ServerCertVerifier> = match security.check {
        Check::IssuerAndName if issuers.is_empty() => {
            Arc::new(Verifier::new(Arc::clone(&provider)).map_err(unusable)?)
        }
        Check::IssuerAndName => {
            WebPkiServerVerifier::builder_with_provider(Arc::new(issuers), Arc::clone(&provider))
                .build()
                .map_err(|error| unusable(rustls::Error::General(error.to_string())))?
        }
        // Anyone can get a certificate from the system's roots, so those prove nothing alone.
        Check::Issuer if issuers.is_empty() => {
            return Err(invalid(
                "sslmode=verify-ca needs a root certificate; give one, or use verify-full",
            ));
        }
        Check::Issuer | Check::IssuerIfKnown => {
            Arc::new(AnyName { issuers, algorithms: provider.signature_verification_algorithms })
        }
    };
    let mut config = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(unusable)?
        .dangerous()
        .with_custom_certificate_verifier(verifier)
        .with_no_client_auth();
    config.alpn_protocols = vec![b"postgresql".to_vec()];
    Ok(MakeRustlsConnect::new(config))
}

/// Accepts a certificate for any name and, if there are no `issuers`, from anyone.
#[derive(Debug)]
struct AnyName {
    issuers: RootCertStore,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for AnyName {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if !self.issuers.is_empty() {
            verify_server_cert_signed_by_trust_anchor(
                &ParsedCertificate::try_from(certificate)?,
                &self.issuers,
                intermediates,
                now,
                self.algorithms.all,
            )?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
