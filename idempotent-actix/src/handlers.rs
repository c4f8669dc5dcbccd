//! Tells apart the attribute handlers that guards put on one method and path.
//!
//! A record keeps a short hash of its handler, and one of its request's headers. Another handler
//! refuses it if the headers differ and this app also has the first handler. A renamed handler is
//! no longer in the app, so its records still replay.

use std::sync::OnceLock;

use actix_web::{
    HttpRequest,
    error::UrlGenerationError,
    http::header::{CONTENT_LENGTH, HOST},
};
use xxhash_rust::xxh3::xxh3_64_with_seed as hash;

use crate::options::Options;

/// A function that has the attribute.
pub struct Handler {
    pub(crate) function: &'static str,
    path: fn() -> &'static str,
    hash: OnceLock<u64>,
    pub(crate) options: &'static Options,
}

/// Each handler in the program has one, from before `main`.
pub struct Registered(pub &'static Handler);

inventory::collect!(Registered);

pub(crate) fn all() -> impl Iterator<Item = &'static Handler> {
    inventory::iter::<Registered>().map(|registered| registered.0)
}

impl Handler {
    /// `path` gives a text that no other handler has.
    pub const fn new(
        function: &'static str,
        path: fn() -> &'static str,
        options: &'static Options,
    ) -> Self {
        Self { function, path, hash: OnceLock::new(), options }
    }

    /// `is_named` says that its resource has its name, as a route macro gives it.
    fn mark_on(&self, route: &str, is_named: bool) -> [u8; 3] {
        let own = self.hash.get_or_init(|| hash((self.path)().as_bytes(), 0));
        short(hash(route.as_bytes(), own ^ u64::from(is_named)))
    }

    /// `route` is the method and the pattern that the request came by.
    pub(crate) fn mark(&self, request: &HttpRequest, route: &str) -> [u8; 6] {
        let [a, b, c] = self.mark_on(route, request.match_name() == Some(self.function));
        let [d, e, f] = short(what_guards_see(request));
        [a, b, c, d, e, f]
    }

    /// Whether another handler on this route made `mark`. Only a resource with a name can be
    /// looked up in the app, so any other handler counts if it is in the program.
    pub(crate) fn has_rival(&self, request: &HttpRequest, route: &str, mark: [u8; 6]) -> bool {
        all().filter(|other| !std::ptr::eq(*other, self)).any(|other| {
            let url = || request.url_for_static(other.function);
            let is_in_app = || url() != Err(UrlGenerationError::ResourceNotFound);
            other.mark_on(route, false) == mark[..3]
                || (other.mark_on(route, true) == mark[..3] && is_in_app())
        })
    }
}

/// A sum, since headers come in any order. A server's port is no part of the request.
fn what_guards_see(request: &HttpRequest) -> u64 {
    let from_uri = |part: Option<&str>| part.map_or(0, |it| hash(it.as_bytes(), 0));
    let mut sum = from_uri(request.uri().host()).wrapping_add(from_uri(request.uri().query()));
    for (name, value) in request.headers() {
        let value = match *name {
            CONTENT_LENGTH => continue,
            HOST => value.as_bytes().split(|&byte| byte == b':').next().unwrap_or_default(),
            _ => value.as_bytes(),
        };
        sum = sum.wrapping_add(hash(value, hash(name.as_ref(), 0)));
    }
    sum
}

fn short(hash: u64) -> [u8; 3] {
    let [a, b, c, ..] = hash.to_le_bytes();
    [a, b, c]
}
