//! libpq and Npgsql both take from the environment what the address does not say.

use std::env;

use super::Wanted;
use crate::store::address::AddressError;

/// Each variable with its keyword, and that keyword's other spellings. sqlx reads those for the
/// host, the login and the options itself.
const VARIABLES: &[(&str, &[&str])] = &[
    ("PGCHANNELBINDING", &["channel_binding"]),
    ("PGCONNECT_TIMEOUT", &["connect_timeout"]),
    ("PGGSSENCMODE", &["gssencmode"]),
    ("PGREQUIREAUTH", &["require_auth"]),
    ("PGREQUIREPEER", &["requirepeer"]),
    ("PGREQUIRESSL", &["requiressl", "ssl"]),
    ("PGSERVICE", &["service"]),
    ("PGSSLCERT", &["sslcert", "ssl-cert"]),
    ("PGSSLCERTMODE", &["sslcertmode"]),
    ("PGSSLCRL", &["sslcrl"]),
    ("PGSSLCRLDIR", &["sslcrldir"]),
    ("PGSSLKEY", &["sslkey", "ssl-key"]),
    ("PGSSLMINPROTOCOLVERSION", &["ssl_min_protocol_version"]),
    ("PGSSLMODE", &["sslmode", "ssl-mode"]),
    ("PGSSLROOTCERT", &["sslrootcert", "ssl-root-cert", "ssl-ca"]),
    ("PGTARGETSESSIONATTRS", &["target_session_attrs"]),
];

pub(super) fn fill_in(wanted: &mut Wanted) -> Result<(), AddressError> {
    for &(variable, keywords) in VARIABLES {
        let value = env::var_os(variable).unwrap_or_default();
        if !value.is_empty() && !keywords.iter().any(|&it| wanted.given.contains(it)) {
            let set = wanted.set(keywords[0], &value.to_string_lossy());
            set.map_err(|fault| fault.about(variable, false))?;
        }
    }
    Ok(())
}

/// A file in the folder where libpq looks by default, if it exists.
pub(super) fn usual_file(name: &str) -> Option<String> {
    let file = env::home_dir()?.join(".postgresql").join(name);
    file.exists().then(|| file.display().to_string())
}
