//! The certificates of both sides, and what `sslmode` asks of the server's.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
    SupportedProtocolVersion,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms},
    pki_types::{
        CertificateDer, CertificateRevocationListDer, PrivateKeyDer, ServerName, UnixTime,
        pem::PemObject,
    },
    sign::{CertifiedKey, SingleCertAndKey},
};
use rustls_platform_verifier::Verifier;
use tokio_postgres::config::SslMode;

use super::certificate::{Parsed, may_limit_names};
use crate::types::error::{Error, ErrorKind, Result};

pub(super) struct Security {
    pub mode: SslMode,
    pub check: Check,
    pub roots: File,
    pub revoked: File,
    pub revoked_dir: Option<PathBuf>,
    pub certificate: File,
    pub key: File,
    /// Whether the handshake tells the server which host is wanted.
    pub names_host: bool,
    pub versions: Vec<&'static SupportedProtocolVersion>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Check {
    /// The issuer if there is a root, and otherwise nothing.
    IssuerIfKnown,
    Issuer,
    IssuerAndName,
}

/// A file that an option names, or else one that is used if it is there.
#[derive(Default)]
pub(super) struct File {
    pub option: &'static str,
    pub path: Option<PathBuf>,
    pub default: Option<PathBuf>,
}

impl File {
    fn read(&self) -> Result<Option<Vec<u8>>> {
        let path = self.path.as_ref().or(self.default.as_ref().filter(|path| path.is_file()));
        path.map(|path| read(path, self.option)).transpose()
    }
}

fn read(path: &Path, option: &str) -> Result<Vec<u8>> {
    fs::read(path).map_err(|error| unreadable(path, option, &error))
}

fn unreadable(path: &Path, option: &str, error: &std::io::Error) -> Error {
    invalid(format!("can't read {} ({error}); correct `{option}`", path.display()))
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidConfig, message)
}

fn unusable(error: impl std::fmt::Display) -> Error {
    invalid(format!("can't set up TLS to the database ({error}); check the certificates"))
}

fn from_pem<T: PemObject>(pem: &[u8], what: &str) -> Result<Vec<T>> {
    let parsed: Result<Vec<_>, _> = T::pem_slice_iter(pem).collect();
    parsed.ok().filter(|found| !found.is_empty()).ok_or_else(|| {
        invalid(format!("the database's {what} is not PEM; give its text with the BEGIN line"))
    })
}

/// Reads files, so it belongs on a blocking thread.
pub(super) fn client_config(security: &Security, pems: Vec<Vec<u8>>) -> Result<ClientConfig> {
    // Named here, since a process may have no default provider, or two to choose from.
    let provider = Arc::new(crypto::aws_lc_rs::default_provider());
    let builder = ClientConfig::builder_with_provider(Arc::clone(&provider));
    let builder = builder.with_protocol_versions(&security.versions).map_err(unusable)?;
    if security.mode == SslMode::Disable {
        return Ok(builder.with_root_certificates(RootCertStore::empty()).with_no_client_auth());
    }
    let builder =
        builder.dangerous().with_custom_certificate_verifier(verifier(security, pems, &provider)?);
    let mut config = match identity(security, &provider)? {
        Some(key) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(key))),
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![b"postgresql".to_vec()];
    config.enable_sni = security.names_host;
    Ok(config)
}

/// The client's certificate and key. rustls's own way to pair them refuses one of version 1.
fn identity(security: &Security, provider: &CryptoProvider) -> Result<Option<CertifiedKey>> {
    let Some(pem) = security.certificate.read()? else { return Ok(None) };
    let chain: Vec<CertificateDer<'_>> = from_pem(&pem, "`sslcert`")?;
    let key = security.key.read()?.ok_or_else(|| {
        invalid("the database's client certificate has no key; name its file with `sslkey`")
    })?;
    let key = PrivateKeyDer::from_pem_slice(&key).ok().or_else(|| key.try_into().ok());
    let key = key.and_then(|key| provider.key_provider.load_private_key(key).ok());
    let key = key.ok_or_else(|| {
        invalid(
            "the database's `sslkey` is encrypted, or no private key; write a plain copy with \
             `openssl pkey`, and name that",
        )
    })?;
    let certified = chain.first().and_then(|first| Parsed::new(first).ok()?.public_key().ok());
    if certified.zip(key.public_key()).is_some_and(|(certified, own)| certified != own) {
        return Err(invalid("the database's `sslkey` is not that of its `sslcert`; name a pair"));
    }
    Ok(Some(CertifiedKey::new(chain, key)))
}

fn verifier(
    security: &Security,
    mut pems: Vec<Vec<u8>>,
    provider: &Arc<CryptoProvider>,
) -> Result<Arc<dyn ServerCertVerifier>> {
    if security.roots.path.is_some() || pems.is_empty() {
        pems.extend(security.roots.read()?);
    }
    let mut roots: Vec<CertificateDer<'static>> = Vec::new();
    for pem in &pems {
        roots.extend(from_pem(pem, "root certificate")?);
    }
    let (check, algorithms) = (security.check, provider.signature_verification_algorithms);
    let mut verifier = LikeLibpq { check, algorithms, roots, standard: None, has_revoked: false };
    match check {
        _ if !verifier.roots.is_empty() => {
            let (mut store, revoked) = (RootCertStore::empty(), revoked(security)?);
            verifier.roots.iter().try_for_each(|root| store.add(root.clone())).map_err(unusable)?;
            verifier.has_revoked = !revoked.is_empty();
            let standard =
                WebPkiServerVerifier::builder_with_provider(store.into(), Arc::clone(provider));
            let standard = standard.with_crls(revoked).enforce_revocation_expiration();
            verifier.standard = Some(standard.build().map_err(unusable)?);
        }
        Check::IssuerAndName
            if security.revoked.path.is_some() || security.revoked_dir.is_some() =>
        {
            return Err(invalid(
                "a list of revoked certificates needs its root; give `sslrootcert`",
            ));
        }
        Check::IssuerAndName => {
            return Ok(Arc::new(Verifier::new(Arc::clone(provider)).map_err(unusable)?));
        }
        // Anyone can get a certificate from the system's roots, so those prove nothing alone.
        Check::Issuer => {
            return Err(invalid(
                "sslmode=verify-ca needs a root certificate; give one, or use verify-full",
            ));
        }
        Check::IssuerIfKnown => {}
    }
    Ok(Arc::new(verifier))
}

fn revoked(security: &Security) -> Result<Vec<CertificateRevocationListDer<'static>>> {
    let mut pems = Vec::new();
    if security.revoked.path.is_some() || security.revoked_dir.is_none() {
        pems.extend(security.revoked.read()?);
    }
    if let Some(dir) = &security.revoked_dir {
        for entry in fs::read_dir(dir).map_err(|error| unreadable(dir, "sslcrldir", &error))? {
            let path = entry.map_err(|error| unreadable(dir, "sslcrldir", &error))?.path();
            // `openssl rehash` names the lists `HASH.r0`, and so on.
            let number = path.extension().and_then(|end| end.to_str()?.strip_prefix('r'));
            if number.is_some_and(|number| number.parse::<u32>().is_ok()) {
                pems.push(read(&path, "sslcrldir")?);
            }
        }
    }
    let lists = pems.iter().map(|pem| from_pem(pem, "list of revoked certificates"));
    Ok(lists.collect::<Result<Vec<_>>>()?.concat())
}

/// The web's rules, and what libpq takes besides: a certificate of version 1, one that is its own
/// root, and a host that is named only as the common name.
#[derive(Debug)]
struct LikeLibpq {
    check: Check,
    algorithms: WebPkiSupportedAlgorithms,
    roots: Vec<CertificateDer<'static>>,
    /// With no roots there is none, and any certificate will do.
    standard: Option<Arc<WebPkiServerVerifier>>,
    has_revoked: bool,
}

impl ServerCertVerifier for LikeLibpq {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        use CertificateError::{NotValidForName, NotValidForNameContext};
        let Some(standard) = &self.standard else { return Ok(ServerCertVerified::assertion()) };
        let error = match standard.verify_server_cert(certificate, intermediates, name, ocsp, now) {
            Err(error) => error,
            verified => return verified,
        };
        // The name is checked last, so the rest holds.
        let lacks_only_name = matches!(
            error,
            rustls::Error::InvalidCertificate(NotValidForName | NotValidForNameContext { .. })
        );
        if lacks_only_name && self.check != Check::IssuerAndName {
            return Ok(ServerCertVerified::assertion());
        }
        let leaf = Parsed::new(certificate)?;
        // Only the standard check knows of revocations, and of limits on an issuer's names.
        let limits_names =
            self.roots.iter().any(may_limit_names) || intermediates.iter().any(may_limit_names);
        match lacks_only_name {
            true if limits_names => return Err(error),
            true => {}
            false if self.has_revoked => return Err(error),
            false if self.roots.contains(certificate) => leaf.check_dates(now)?,
            false if leaf.is_version_1() => {
                let (intermediates, roots) = (Parsed::all(intermediates), Parsed::all(&self.roots));
                leaf.check_issuers(&intermediates, &roots, now, &self.algorithms)?;
            }
            false => return Err(error),
        }
        if self.check == Check::IssuerAndName && !leaf.names(name) {
            return Err(if lacks_only_name { error } else { NotValidForName.into() });
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let Some(leaf) = Parsed::new(certificate).ok().filter(Parsed::is_version_1) else {
            return crypto::verify_tls12_signature(
                message,
                certificate,
                signature,
                &self.algorithms,
            );
        };
        let scheme = self.algorithms.mapping.iter().find(|(scheme, _)| *scheme == signature.scheme);
        let algorithms = scheme.into_iter().flat_map(|(_, algorithms)| algorithms.iter().copied());
        match leaf.has_signed(message, signature.signature(), algorithms) {
            true => Ok(HandshakeSignatureValid::assertion()),
            false => Err(CertificateError::BadSignature.into()),
        }
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let Some(leaf) = Parsed::new(certificate).ok().filter(Parsed::is_version_1) else {
            return crypto::verify_tls13_signature(
                message,
                certificate,
                signature,
                &self.algorithms,
            );
        };
        let key = leaf.public_key()?;
        crypto::verify_tls13_signature_with_raw_key(message, &key, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
