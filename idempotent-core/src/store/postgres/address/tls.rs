//! How much protection an address asks for, and how it is given.

use sqlx::postgres::{PgConnectOptions, PgSslMode};

#[cfg(all(unix, feature = "tls"))]
pub(super) use super::relay::Relay;
use super::{Fault, Handshake, environment::usual_file, invalid, is_among};
use crate::store::address::{AddressError, flag};

#[cfg(not(all(unix, feature = "tls")))]
pub(super) type Relay = std::convert::Infallible;

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Mode {
    Disable,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

#[derive(Default)]
pub(super) struct Wanted {
    pub is_npgsql: bool,
    /// Whether `require` is to ignore a root certificate.
    pub trusts_anyone: bool,
    mode: Option<Mode>,
    insists: bool,
    binds_channel: Option<bool>,
    has_key_password: bool,
    /// The names of files.
    root: Option<String>,
    pub certificate: Option<String>,
    pub key: Option<String>,
}

impl Wanted {
    /// Takes one of libpq's keywords on protection. Any other is unknown.
    pub fn set(&mut self, name: &str, value: &str) -> Result<(), Fault> {
        let word = value.replace([' ', '_', '-'], "").to_ascii_lowercase();
        let file = Some(value.to_owned()).filter(|it| !it.is_empty());
        match (name, &*word) {
            ("sslmode" | "ssl-mode", word) => {
                self.trusts_anyone |= word == "noverify";
                self.mode = Some(match word {
                    "disable" => Mode::Disable,
                    "allow" | "prefer" => Mode::Prefer,
                    "require" | "noverify" => Mode::Require,
                    "verifyca" => Mode::VerifyCa,
                    "verifyfull" => Mode::VerifyFull,
                    _ => {
                        return Err(Fault::MustBe(
                            "disable, prefer, require, verify-ca or verify-full",
                        ));
                    }
                });
            }
            ("ssl" | "requiressl", word) => {
                self.insists = flag(word).ok_or(Fault::MustBe("true or false"))?;
            }
            ("channel_binding", word) if is_among("disable prefer require", word) => {
                self.binds_channel = Some(word == "require");
            }
            ("channel_binding", _) => return Err(Fault::MustBe("disable, prefer or require")),
            ("sslrootcert" | "ssl-root-cert" | "ssl-ca", _) => self.root = file,
            ("sslcert" | "ssl-cert", _) => self.certificate = file,
            ("sslkey" | "ssl-key", _) => self.key = file,
            ("sslpassword", _) => self.has_key_password = file.is_some(),
            ("gssencmode", "disable" | "prefer") | ("sslcertmode", "allow") => {}
            ("ssl_min_protocol_version", "tlsv1" | "tlsv1.1" | "tlsv1.2") => {}
            (
                "gssencmode" | "sslcertmode" | "sslcrl" | "sslcrldir" | "ssl_min_protocol_version",
                _,
            ) => {
                return Err(Fault::Unsupported(
                    "remove it, and protect the connection with `sslmode`",
                ));
            }
            _ => return Err(Fault::Unknown),
        }
        Ok(())
    }

    /// Finds the default issuer, and refuses the files that cannot have their effect.
    fn check_files(&mut self, is_off: bool) -> Result<(), AddressError> {
        self.root = self.root.take().or_else(|| usual_file("root.crt"));
        // libpq reads the list whenever it has an issuer's file.
        let has_issuer = self.root.as_ref().is_some_and(|it| it != "system");
        if has_issuer
            && !is_off
            && let Some(list) = usual_file("root.crl")
        {
            let fix = "no revocation list is read, so move it away, and trust only issuers \
                       that have revoked nothing";
            return Err(Fault::Unsupported(fix).about(&list, false));
        }
        match self.has_key_password && self.key.is_some() {
            true => Err(Fault::Unsupported("decrypt the key's file").about("sslpassword", false)),
            false => Ok(()),
        }
    }

    /// sqlx cannot bind a login to its channel. A verified name keeps out the same impostor.
    fn mode(&mut self, is_socket: bool) -> Result<Mode, AddressError> {
        let needs_name =
            self.root.take_if(|it| it == "system").is_some() || self.binds_channel == Some(true);
        let mode = match self.mode.unwrap_or(Mode::Prefer) {
            _ if is_socket && self.binds_channel != Some(true) => Mode::Disable,
            Mode::Disable if needs_name || self.insists => {
                return Err(invalid("it asks for TLS, and `sslmode` turns TLS off"));
            }
            _ if needs_name => Mode::VerifyFull,
            Mode::Prefer if self.insists => Mode::Require,
            mode => mode,
        };
        match (mode, &self.root) {
            (Mode::Require, Some(_)) if !self.trusts_anyone => Ok(Mode::VerifyCa),
            // Anyone can get a certificate from one of the system's issuers.
            (Mode::VerifyCa, None) if !self.is_npgsql => {
                Err(invalid("verify-ca needs `sslrootcert`: name the file, or use verify-full"))
            }
            _ => Ok(mode),
        }
    }

    /// `number` is the server's IP address, if its name is not to be looked up.
    #[cfg_attr(not(all(unix, feature = "tls")), expect(unused_variables))]
    pub fn apply(
        mut self,
        mut server: PgConnectOptions,
        number: Option<String>,
        handshake: Handshake,
    ) -> Result<(PgConnectOptions, Option<Relay>), AddressError> {
        let is_socket = server.get_socket().is_some() || server.get_host().starts_with('/');
        self.check_files(is_socket || self.mode == Some(Mode::Disable))?;
        let mode = self.mode(is_socket)?;
        if mode >= Mode::Require && !cfg!(feature = "tls") {
            return Err(AddressError::needs_feature("PostgreSQL", "TLS", "tls"));
        }
        let pinned = self.root.as_deref().filter(|_| mode >= Mode::VerifyCa);
        #[cfg(not(all(unix, feature = "tls")))]
        if pinned.is_some() {
            return Err(invalid("a root certificate of your own is supported only on Unix"));
        }
        #[cfg(all(unix, feature = "tls"))]
        if pinned.is_some() || handshake == Handshake::ByRelay && mode < Mode::VerifyCa {
            let (certificate, key) = (self.certificate.as_deref(), self.key.as_deref());
            return Relay::start(
                certificate,
                key,
                pinned,
                mode == Mode::VerifyFull,
                &server,
                number,
            )
            .map(|(relay, at)| (server.socket(at).ssl_mode(PgSslMode::Disable), Some(relay)))
            .map_err(|error| invalid(format_args!("cannot set up TLS: {error}")));
        }
        // sqlx has read the variables itself, and takes a certificate's text there too.
        let is_file = |it: &String| !it.contains("-----BEGIN");
        server = self
            .certificate
            .into_iter()
            .filter(is_file)
            .fold(server, PgConnectOptions::ssl_client_cert);
        server =
            self.key.into_iter().filter(is_file).fold(server, PgConnectOptions::ssl_client_key);
        let mode = match mode {
            Mode::Disable => PgSslMode::Disable,
            Mode::Prefer => PgSslMode::Prefer,
            Mode::Require => PgSslMode::Require,
            Mode::VerifyCa => PgSslMode::VerifyCa,
            Mode::VerifyFull => PgSslMode::VerifyFull,
        };
        Ok((server.ssl_root_cert_from_pem(Vec::new()).ssl_mode(mode), None))
    }
}
