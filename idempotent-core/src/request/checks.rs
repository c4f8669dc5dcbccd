//! The hashes that a request must match in a record.

/// What a request must match to be given a record's response.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Checks {
    pub fingerprint: [u8; 16],
    pub credentials: Option<[u8; 12]>,
}

/// Short hashes beside the [`Checks`], which no derived key rests on. A record that lacks one
/// passes its check.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Marks {
    /// By which a declared caller's records are found.
    pub caller: Option<[u8; 6]>,
    /// Tells apart the handlers of one operation.
    pub handler: Option<[u8; 6]>,
    pub credentials: CredentialsMarks,
    /// Beside a declared fingerprint: 2 bytes for the names of the path's parameters, and 6 for
    /// their values.
    pub parameters: Option<[u8; 8]>,
}

/// Of what says who is calling, by each rule that a server of the service may go by.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct CredentialsMarks {
    /// Of the value that the service gives as `credentials`.
    pub declared: Option<[u8; 6]>,
    /// Of the headers, where no caller is declared.
    pub current: Option<[u8; 6]>,
    /// By the rule of 0.2.0, which writes and compares only this one.
    pub earlier: Option<[u8; 6]>,
}

impl CredentialsMarks {
    /// By the best rule that both have a mark for. `None` if there is none.
    pub fn differ_from(self, other: Self) -> Option<bool> {
        let by_headers = self.current.zip(other.current).or(self.earlier.zip(other.earlier));
        let (own, other) = self.declared.zip(other.declared).or(by_headers)?;
        Some(own != other)
    }
}
