//! Whose certificate a store's server may show.

use std::{
    io,
    sync::{Arc, LazyLock},
};

use rustls::{
    ClientConfig, ConfigBuilder, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::{
        WantsClientCert,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{
        CryptoProvider, WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature,
    },
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::ParsedCertificate,
};

static SYSTEM_ROOTS: LazyLock<Arc<RootCertStore>> =
    LazyLock::new(|| Arc::new(roots_of(rustls_native_certs::load_native_certs().certs)));

#[derive(Debug)]
pub(super) enum Trust {
    System,
    Anyone,
    /// These issuers and no others.
    #[cfg_attr(not(all(unix, feature = "postgres")), allow(dead_code))]
    Pinned {
        issuers: Vec<CertificateDer<'static>>,
        checks_name: bool,
    },
}

/// rustls panics if it has to choose between two providers. Losing a race to install one is fine.
pub(super) fn provider() -> Option<Arc<CryptoProvider>> {
    if CryptoProvider::get_default().is_none() {
        let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    }
    CryptoProvider::get_default().cloned()
}

fn roots_of(issuers: Vec<CertificateDer<'static>>) -> RootCertStore {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(issuers);
    roots
}

impl Trust {
    pub fn config(self) -> io::Result<ConfigBuilder<ClientConfig, WantsClientCert>> {
        let provider = provider().ok_or_else(|| io::Error::other("there is no TLS provider"))?;
        let algorithms = provider.signature_verification_algorithms;
        let builder = ClientConfig::builder_with_provider(provider);
        let builder = builder.with_safe_default_protocol_versions().map_err(io::Error::other)?;
        Ok(match self {
            Self::System => builder.with_root_certificates(SYSTEM_ROOTS.clone()),
            trust => {
                let verifier = Arc::new(Verifier { trust, algorithms });
                builder.dangerous().with_custom_certificate_verifier(verifier)
            }
        })
    }
}

#[derive(Debug)]
struct Verifier {
    trust: Trust,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    /// rustls cannot read the key of a version 1 certificate. Where any certificate will do, its
    /// signature proves nothing, since an impostor could sign with its own.
    fn waives_signature(&self, own: &CertificateDer<'_>) -> bool {
        matches!(self.trust, Trust::Anyone) && ParsedCertificate::try_from(own).is_err()
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if let Trust::Pinned { issuers, checks_name } = &self.trust {
            let parsed = ParsedCertificate::try_from(own)?;
            // OpenSSL marks a self-signed certificate as an issuer, which rustls takes of no server.
            if !issuers.contains(own) {
                let (roots, all) = (roots_of(issuers.clone()), self.algorithms.all);
                verify_server_cert_signed_by_trust_anchor(&parsed, &roots, chain, now, all)?;
            }
            if *checks_name {
                verify_server_name(&parsed, name)?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        own: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        if self.waives_signature(own) {
            return Ok(HandshakeSignatureValid::assertion());
        }
        verify_tls12_signature(message, own, signed, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        own: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        if self.waives_signature(own) {
            return Ok(HandshakeSignatureValid::assertion());
        }
        verify_tls13_signature(message, own, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
