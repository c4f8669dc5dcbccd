//! What names a request: its operation, caller, key and fingerprint.

pub(crate) mod checks;
pub(crate) mod fingerprint;
mod guid;
pub(crate) mod id;
pub(crate) mod key;
pub(crate) mod name;
pub(crate) mod note;
pub(crate) mod source;
pub(crate) mod value;

use compact_str::CompactString;

use self::{
    checks::{Checks, CredentialsMarks, Marks},
    fingerprint::Fingerprint,
    id::RecordId,
    key::Key,
    note::Note,
    source::{Secret, Source, caller_mark},
    value::{Caller, Digest},
};

/// Everything that identifies a request.
pub struct Request {
    /// What is being done.
    pub operation: CompactString,
    /// Whose key it is.
    pub caller: Caller,
    /// The key.
    pub key: Key,
    /// What must be equal for a replay.
    pub fingerprint: Fingerprint,
    /// `Authorization` and `X-Api-Key`, where no caller is declared. Derived keys rest on them.
    pub login: Option<Fingerprint>,
    /// All that says who is calling, where no caller is declared.
    pub credentials: Option<Fingerprint>,
    /// Who the service says is calling. It is compared in the place of the headers, and names nothing.
    pub declared_credentials: Option<Caller>,
    /// `credentials`, as 0.2.0 reads them.
    pub earlier_credentials: Option<Fingerprint>,
    /// The names and the values of the path's parameters, where the fingerprint lacks them.
    pub parameters: Option<[Fingerprint; 2]>,
    /// The business key.
    pub business_key: Option<Digest>,
    /// A short hash of the handler, where another might share its operation.
    pub handler: Option<[u8; 6]>,
    /// What a person sees beside the key.
    pub note: Option<Note>,
}

/// A request, reduced to hashes. It is all that a request keeps while it waits or runs.
#[derive(Clone)]
pub struct Identity {
    pub(crate) key: Target,
    /// If there is one, it is the authority: claimed second, and finished first.
    pub(crate) business: Option<Box<Target>>,
    pub(crate) note: Option<Note>,
}

/// A record that a request needs, and what the request must match there.
#[derive(Clone)]
pub(crate) struct Target {
    pub id: RecordId,
    pub secret: Secret,
    pub checks: Checks,
    pub marks: Marks,
    /// On a key's record, the masked digest of its business key.
    pub business_key: Option<Box<Digest>>,
}

impl Request {
    /// A request with only a name and a fingerprint.
    pub fn new(
        operation: CompactString,
        caller: Caller,
        key: Key,
        fingerprint: Fingerprint,
    ) -> Self {
        Self {
            operation,
            caller,
            key,
            fingerprint,
            login: None,
            credentials: None,
            declared_credentials: None,
            earlier_credentials: None,
            parameters: None,
            business_key: None,
            handler: None,
            note: None,
        }
    }

    /// Whether two callers could meet on one of its records by accident. On a business key's they
    /// always could.
    pub fn is_guessable(&self) -> bool {
        self.business_key.is_some() || !guid::has_random(self.key.as_str())
    }

    pub(crate) fn identify(self, prefix: &str) -> Identity {
        let Self { operation, caller, key, business_key, handler, .. } = self;
        let target = |source: Source, link| {
            let secret = source.secret;
            let checks = secret.checks(&self.fingerprint, self.login.as_ref());
            let parameters = |[names, values]: &[Fingerprint; 2]| {
                let mut mark: [u8; 8] = secret.keyed(&values.0);
                mark[..2].copy_from_slice(&secret.keyed::<2>(&names.0));
                mark
            };
            let declared = self.declared_credentials.as_ref().map(Caller::name);
            let caller = Some(source.caller.name()).filter(|name| !name.is_empty()).or(declared);
            let mark = |it: &Option<Fingerprint>| it.as_ref().map(|it| secret.keyed(&it.0));
            let current = mark(&self.credentials);
            // For most requests the two rules agree.
            let is_same = self.earlier_credentials == self.credentials;
            let marks = Marks {
                caller: caller.map(|name| caller_mark(prefix, name, &checks.fingerprint)),
                handler,
                credentials: CredentialsMarks {
                    declared: declared.map(|it| secret.keyed(&[b"I", it.as_bytes()].concat())),
                    current,
                    earlier: if is_same { current } else { mark(&self.earlier_credentials) },
                },
                parameters: self.parameters.as_ref().map(parameters),
            };
            Target { id: RecordId::of(prefix, source), secret, checks, marks, business_key: link }
        };
        let source = Source::of_key(prefix, operation, caller, key);
        let business = business_key.map(|it| Box::new(target(source.business(prefix, &it), None)));
        let link = business_key.map(|it| Box::new(source.secret.mask(&it)));
        Identity { key: target(source, link), business, note: self.note }
    }
}

impl Identity {
    /// As [`Request::is_guessable`].
    pub fn is_guessable(&self) -> bool {
        !self.authority().id.key().is_some_and(guid::has_random)
    }

    /// Whether the service has said who is calling, with `credentials`.
    pub fn has_declared_credentials(&self) -> bool {
        self.key.marks.credentials.declared.is_some()
    }

    pub(crate) fn authority(&self) -> &Target {
        self.business.as_deref().unwrap_or(&self.key)
    }
}

impl Target {
    pub fn is_business(&self) -> bool {
        self.id.key().is_none()
    }
}
