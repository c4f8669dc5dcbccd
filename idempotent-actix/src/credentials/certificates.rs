//! A client's certificate, as a proxy forwards it.
//!
//! Its hash, serial number, dates and bytes change when it is renewed, so they are left out where
//! something else names it. Two issuers may give out one subject, so where the key is guessable
//! only a URI, such as a SPIFFE id, names it well enough.

use actix_web::http::header::HeaderMap;

use super::common::{Words, has, joined, split_outside_quotes, words};

static ROTATES: Words = Words::new(|| {
    words(
        "hash fingerprint thumbprint sha1 sha256 serial validity notbefore notafter start end \
         remain leaf chain pem",
    )
});

/// The fields that count in a line of Envoy's header.
pub(super) fn fields(line: &[u8], is_guessable: bool) -> impl Iterator<Item = &[u8]> {
    fn is(field: &[u8], name: &str) -> bool {
        field.split_at_checked(name.len()).is_some_and(|(start, value)| {
            start.eq_ignore_ascii_case(name.as_bytes()) && !matches!(value, b"" | b"\"\"")
        })
    }
    split_outside_quotes(line, b',').flat_map(move |certificate| {
        let fields = || split_outside_quotes(certificate, b';');
        let is_named = fields().any(|it| is(it, "uri=") || !is_guessable && is(it, "subject="));
        let rotates =
            |field: &[u8]| ["hash=", "cert=", "chain="].iter().any(|name| is(field, name));
        fields().filter(move |field| !(is_named && rotates(field)))
    })
}

/// For the proxies that send a header for each part of a certificate.
pub(super) fn is_left_out(name: &str, headers: &HeaderMap, is_guessable: bool) -> bool {
    let names_it = |part: &str| {
        let is_subject = part.contains("subject") || part == "sdn";
        part.contains("uri") || part.contains("spiffe") || !is_guessable && is_subject
    };
    let rotates = |part: &str| {
        let is_whole = matches!(part, "" | "cert" | "escapedcert");
        (is_whole || has(&ROTATES, part)) && !part.contains("issuer") && !part.contains("subject")
    };
    is_part(name, rotates)
        && headers.iter().any(|(other, line)| !line.is_empty() && is_part(other.as_str(), names_it))
}

/// Whether the header is a certificate's, and the rest of its name passes `test`.
fn is_part(name: &str, test: impl Fn(&str) -> bool) -> bool {
    let name = joined(name);
    let starts = ["clientcertificate", "clientcert", "sslclient"];
    starts.iter().find_map(|start| name.split_once(start)).is_some_and(|(_, part)| test(part))
}
