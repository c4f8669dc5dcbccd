//! How much protection an address asks for, and how it is given.

use std::env;

use sqlx::postgres::{PgConnectOptions, PgSslMode};

#[cfg(all(unix, feature = "tls"))]
pub(super) use super::relay::Relay;
use super::{Fault, invalid, is_among};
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
    pub root: Option<String>,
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

    /// libpq and Npgsql both take from the environment what the address does not say.
    fn fill_in(&mut self) -> Result<(), AddressError> {
        for (is_missing, variable, name) in [
            (self.mode.is_none(), "PGSSLMODE", "sslmode"),
            (self.binds_channel.is_none(), "PGCHANNELBINDING", "channel_binding"),
            (self.root.is_none(), "PGSSLROOTCERT", "sslrootcert"),
            (self.certificate.is_none(), "PGSSLCERT", "sslcert"),
            (self.key.is_none(), "PGSSLKEY", "sslkey"),
        ] {
            if let Some(value) = env::var(variable).ok().filter(|it| is_missing && !it.is_empty()) {
                self.set(name, &value).map_err(|fault| fault.about(variable, false))?;
            }
        }
        let usual = env::home_dir().map(|home| home.join(".postgresql/root.crt"));
        let usual = usual.filter(|file| file.exists()).map(|file| file.display().to_string());
        self.root = self.root.take().or(usual);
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
    ) -> Result<(PgConnectOptions, Option<Relay>), AddressError> {
        self.fill_in()?;
        let mode =
            self.mode(server.get_socket().is_some() || server.get_host().starts_with('/'))?;
        if mode >= Mode::Require && !cfg!(feature = "tls") {
            return Err(AddressError::needs_feature("PostgreSQL", "TLS", "tls"));
        }
        if mode >= Mode::VerifyCa && self.root.is_some() {
            #[cfg(not(all(unix, feature = "tls")))]
            return Err(invalid("a root certificate of your own is supported only on Unix"));
            #[cfg(all(unix, feature = "tls"))]
            return Relay::start(&self, mode == Mode::VerifyFull, &server, number)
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
