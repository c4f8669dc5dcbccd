//! The host that a client asked for, which may be all that tells two tenants apart.

use actix_web::{
    HttpRequest,
    http::header::{FORWARDED, HOST, HeaderName, X_FORWARDED_HOST},
};

const X_ORIGINAL_HOST: HeaderName = HeaderName::from_static("x-original-host");

/// The first line of each header that may name it.
pub(super) struct Hosts<'a> {
    request: &'a HttpRequest,
    has_forwarded: bool,
    forwarded_host: Option<&'a str>,
    original_host: Option<&'a str>,
    own: Option<&'a str>,
}

fn lines(request: &HttpRequest, name: HeaderName) -> impl Iterator<Item = &str> {
    request.headers().get_all(name).filter_map(|line| line.to_str().ok())
}

impl<'a> Hosts<'a> {
    pub fn of(request: &'a HttpRequest) -> Self {
        let first = |name| lines(request, name).next();
        Self {
            request,
            has_forwarded: first(FORWARDED).is_some(),
            forwarded_host: first(X_FORWARDED_HOST),
            original_host: first(X_ORIGINAL_HOST),
            own: first(HOST).or_else(|| request.uri().host()),
        }
    }

    /// Each proxy on the way may have put the name that it saw in a header of its own, so none of
    /// them hides another.
    pub fn names(&self) -> Vec<Vec<u8>> {
        let of_proxies = [self.in_forwarded(), self.forwarded_host, self.original_host]
            .map(|host| host.filter(|it| !it.is_empty()));
        if of_proxies == [None; 3] {
            return Vec::from_iter(self.own.and_then(name_in));
        }
        let mut names = Vec::from_iter(of_proxies.into_iter().flatten().filter_map(name_in));
        names.sort();
        names.dedup();
        names
    }

    fn in_forwarded(&self) -> Option<&'a str> {
        if !self.has_forwarded {
            return None;
        }
        lines(self.request, FORWARDED).flat_map(|line| line.split([',', ';'])).find_map(|pair| {
            let (name, host) = pair.split_once('=')?;
            name.trim().eq_ignore_ascii_case("host").then(|| host.trim().trim_matches('"'))
        })
    }

    /// The one name that 0.2.0 reads.
    pub fn earlier_name(&self) -> Option<Vec<u8>> {
        if self.has_forwarded {
            return name_in(self.request.connection_info().host());
        }
        name_in(self.forwarded_host.or(self.original_host).or(self.own)?)
    }
}

/// The first host in a line, without its port. `None` for an address, which names a server and no
/// tenant.
fn name_in(host: &str) -> Option<Vec<u8>> {
    let end = host.bytes().position(|byte| matches!(byte, b':' | b',')).unwrap_or(host.len());
    let name = host.get(..end)?.trim_ascii().trim_end_matches('.');
    let is_address = name.starts_with('[')
        || name.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'.'))
        || name.eq_ignore_ascii_case("localhost");
    (!is_address).then(|| name.to_ascii_lowercase().into())
}
