//! Checks of the certificates that OpenSSL takes and rustls doesn't.
//!
//! Those that PostgreSQL's own manual makes are among them. Whatever isn't understood is refused.

use std::net::IpAddr;

use rustls::{
    CertificateError,
    crypto::WebPkiSupportedAlgorithms,
    pki_types::{
        CertificateDer, ServerName, SignatureVerificationAlgorithm, SubjectPublicKeyInfoDer,
        UnixTime,
    },
};
use x509_cert::{
    Certificate, Version,
    der::{
        Decode, Encode,
        asn1::AnyRef,
        oid::{AssociatedOid, db::rfc4519::CN},
    },
    ext::{
        Extension,
        pkix::{
            BasicConstraints, ExtendedKeyUsage, KeyUsage, NameConstraints, SubjectAltName,
            name::GeneralName,
        },
    },
    spki::AlgorithmIdentifierOwned,
};

/// The most issuers between a server's certificate and its root.
const MAX_INTERMEDIATES: u8 = 6;

pub(super) struct Parsed(Certificate);

impl Parsed {
    pub(super) fn new(der: &CertificateDer<'_>) -> Result<Self, CertificateError> {
        Certificate::from_der(der).map(Self).map_err(|_| CertificateError::BadEncoding)
    }

    pub(super) fn all(ders: &[CertificateDer<'_>]) -> Vec<Self> {
        ders.iter().filter_map(|der| Self::new(der).ok()).collect()
    }

    pub(super) fn is_version_1(&self) -> bool {
        self.0.tbs_certificate.version == Version::V1 && self.extensions().is_empty()
    }

    pub(super) fn public_key(&self) -> Result<SubjectPublicKeyInfoDer<'static>, CertificateError> {
        let der = self.0.tbs_certificate.subject_public_key_info.to_der();
        der.map(Into::into).map_err(|_| CertificateError::BadEncoding)
    }

    pub(super) fn check_dates(&self, now: UnixTime) -> Result<(), CertificateError> {
        let validity = self.0.tbs_certificate.validity;
        if now.as_secs() < validity.not_before.to_unix_duration().as_secs() {
            Err(CertificateError::NotValidYet)
        } else if now.as_secs() > validity.not_after.to_unix_duration().as_secs() {
            Err(CertificateError::Expired)
        } else {
            Ok(())
        }
    }

    /// Follows its issuers up to one of the roots.
    pub(super) fn check_issuers(
        &self,
        intermediates: &[Self],
        roots: &[Self],
        now: UnixTime,
        algorithms: &WebPkiSupportedAlgorithms,
    ) -> Result<(), CertificateError> {
        self.check_dates(now)?;
        let mut current = self;
        for below in 0..=MAX_INTERMEDIATES {
            let issued = |issuer: &Self| {
                issuer.check_dates(now).is_ok() && issuer.issued(current, algorithms)
            };
            // A root of version 1 has no way to say that it is an authority.
            if roots
                .iter()
                .any(|root| (root.is_version_1() || root.may_issue(below)) && issued(root))
            {
                return Ok(());
            }
            let next =
                intermediates.iter().find(|issuer| issuer.may_issue(below) && issued(issuer));
            current = next.ok_or(CertificateError::UnknownIssuer)?;
        }
        Err(CertificateError::UnknownIssuer)
    }

    /// Whether it is an authority with no limits but on how many more there are below it.
    fn may_issue(&self, authorities_below: u8) -> bool {
        let fields = &self.0.tbs_certificate;
        let is_authority = matches!(fields.get::<BasicConstraints>(), Ok(Some((_, basic)))
            if basic.ca && basic.path_len_constraint.is_none_or(|most| authorities_below <= most));
        let signs =
            fields.get::<KeyUsage>().is_ok_and(|it| it.is_none_or(|(_, it)| it.key_cert_sign()));
        let is_understood = |extension: &Extension| match extension.extn_id {
            BasicConstraints::OID | KeyUsage::OID => true,
            NameConstraints::OID | ExtendedKeyUsage::OID => false,
            _ => !extension.critical,
        };
        is_authority && signs && self.extensions().iter().all(is_understood)
    }

    fn issued(&self, other: &Self, algorithms: &WebPkiSupportedAlgorithms) -> bool {
        let Certificate { tbs_certificate: fields, signature_algorithm, signature } = &other.0;
        let (Ok(message), Some(signature)) = (fields.to_der(), signature.as_bytes()) else {
            return false;
        };
        let fitting = algorithms.all.iter().copied();
        let fitting = fitting.filter(|known| is(signature_algorithm, &known.signature_alg_id()));
        fields.issuer == self.0.tbs_certificate.subject
            && self.has_signed(&message, signature, fitting)
    }

    /// Whether its key made the signature, with one of the algorithms that fit that key.
    pub(super) fn has_signed(
        &self,
        message: &[u8],
        signature: &[u8],
        mut algorithms: impl Iterator<Item = &'static dyn SignatureVerificationAlgorithm>,
    ) -> bool {
        let info = &self.0.tbs_certificate.subject_public_key_info;
        let Some(key) = info.subject_public_key.as_bytes() else { return false };
        algorithms.any(|algorithm| {
            is(&info.algorithm, &algorithm.public_key_alg_id())
                && algorithm.verify_signature(key, message, signature).is_ok()
        })
    }

    /// libpq's rule: the common name counts unless there is another name of the host's kind.
    pub(super) fn names(&self, host: &ServerName<'_>) -> bool {
        let (fields, host) = (&self.0.tbs_certificate, host.to_str());
        let Ok(others) = fields.get::<SubjectAltName>() else { return false };
        let address = host.parse::<IpAddr>().ok().map(|address| match address {
            IpAddr::V4(address) => address.octets().to_vec(),
            IpAddr::V6(address) => address.octets().to_vec(),
        });
        let mut has_own_kind = false;
        for other in others.into_iter().flat_map(|(_, names)| names.0) {
            match other {
                GeneralName::DnsName(name) if fits(name.as_bytes(), &host) => return true,
                GeneralName::IpAddress(it) if Some(it.as_bytes()) == address.as_deref() => {
                    return true;
                }
                GeneralName::DnsName(_) => has_own_kind |= address.is_none(),
                GeneralName::IpAddress(_) => has_own_kind |= address.is_some(),
                _ => {}
            }
        }
        let mut parts = fields.subject.0.iter().flat_map(|part| part.0.iter());
        let common_name = parts.find(|part| part.oid == CN);
        !has_own_kind && common_name.is_some_and(|name| fits(name.value.value(), &host))
    }

    fn extensions(&self) -> &[Extension] {
        self.0.tbs_certificate.extensions.as_deref().unwrap_or_default()
    }
}

/// rustls reads some certificates that [`Parsed`] doesn't, and any of those could have such a limit.
pub(super) fn may_limit_names(der: &CertificateDer<'_>) -> bool {
    let is_limit = |extension: &Extension| extension.extn_id == NameConstraints::OID;
    Parsed::new(der).ok().is_none_or(|parsed| parsed.extensions().iter().any(is_limit))
}

/// rustls has an algorithm's identifier without the sequence around it.
fn is(algorithm: &AlgorithmIdentifierOwned, identifier: &[u8]) -> bool {
    let der = algorithm.to_der().unwrap_or_default();
    AnyRef::from_der(&der).is_ok_and(|sequence| sequence.value() == identifier)
}

/// A `*` stands for the host's first label.
fn fits(name: &[u8], host: &str) -> bool {
    match (name.strip_prefix(b"*."), host.split_once('.')) {
        (Some(domain), Some((_, rest))) => domain.eq_ignore_ascii_case(rest.as_bytes()),
        _ => name.eq_ignore_ascii_case(host.as_bytes()),
    }
}
