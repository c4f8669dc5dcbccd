//! The key header and the refusals, for `#[utoipa::path]`.
//!
//! ```
//! # use actix_web::{Responder, post};
//! use idempotent_actix::{idempotent, openapi::{KeyHeader, Refusals}};
//!
//! #[utoipa::path(post, path = "/api/orders", params(KeyHeader), responses(Refusals, (status = 200)))]
//! #[post("/api/orders")]
//! #[idempotent]
//! async fn create_order() -> impl Responder {
//!     "placed"
//! }
//! ```

use std::collections::BTreeMap;

use idempotent_core::RefusalCode;
use utoipa::{
    IntoParams, IntoResponses,
    openapi::{
        Content, HeaderBuilder, ObjectBuilder, RefOr, Required, Response, ResponseBuilder, Type,
        path::{Parameter, ParameterBuilder, ParameterIn},
    },
};

const CODES: [RefusalCode; 14] = [
    RefusalCode::KeyMissing,
    RefusalCode::KeyInvalid,
    RefusalCode::InProgress,
    RefusalCode::OutcomeUnknown,
    RefusalCode::BusinessKeyConflict,
    RefusalCode::ResponseUnavailable,
    RefusalCode::RequestTooLarge,
    RefusalCode::RequestMismatch,
    RefusalCode::CallerMismatch,
    RefusalCode::StepFailed,
    RefusalCode::NotConfigured,
    RefusalCode::RecordUnreadable,
    RefusalCode::StoreUnavailable,
    RefusalCode::TimedOut,
];

/// A required `Idempotency-Key` header, for `params(..)`.
#[derive(Debug)]
#[non_exhaustive]
pub struct KeyHeader;

/// An optional `Idempotency-Key` header, for `params(..)` on a route with `required = false`.
#[derive(Debug)]
#[non_exhaustive]
pub struct OptionalKeyHeader;

/// Every refusal, by status, for `responses(..)`. List it first, so that a response of your own
/// with the same status replaces it.
#[derive(Debug)]
#[non_exhaustive]
pub struct Refusals;

fn of_type(kind: Type) -> ObjectBuilder {
    ObjectBuilder::new().schema_type(kind)
}

/// It has no example, because Swagger would send that one key with every request.
fn key_header(required: Required) -> Vec<Parameter> {
    let parameter = ParameterBuilder::new()
        .name("Idempotency-Key")
        .parameter_in(ParameterIn::Header)
        .required(required)
        .description(Some(
            "A new GUID for new work, and the same one for every retry. \
             A retry gets the first response, with `Idempotent-Replayed: true`.",
        ))
        .schema(Some(of_type(Type::String).min_length(Some(1)).max_length(Some(255))));
    vec![parameter.build()]
}

impl IntoParams for KeyHeader {
    fn into_params(_: impl Fn() -> Option<ParameterIn>) -> Vec<Parameter> {
        key_header(Required::True)
    }
}

impl IntoParams for OptionalKeyHeader {
    fn into_params(_: impl Fn() -> Option<ParameterIn>) -> Vec<Parameter> {
        key_header(Required::False)
    }
}

impl IntoResponses for Refusals {
    fn responses() -> BTreeMap<String, RefOr<Response>> {
        let by_status = CODES.chunk_by(|a, b| a.status() == b.status());
        by_status.map(|codes| (codes[0].status().to_string(), response(codes).into())).collect()
    }
}

fn response(codes: &[RefusalCode]) -> Response {
    let names: Vec<_> = codes.iter().map(|code| code.as_str()).collect();
    let mut problem = ObjectBuilder::new();
    for (name, schema) in [
        ("type", of_type(Type::String)),
        ("title", of_type(Type::String)),
        ("status", of_type(Type::Integer)),
        ("code", of_type(Type::String).enum_values(Some(names.clone()))),
        ("detail", of_type(Type::String)),
    ] {
        problem = problem.property(name, schema).required(name);
    }
    if codes.contains(&RefusalCode::ResponseUnavailable) {
        problem = problem
            .property("original_status", of_type(Type::Integer))
            .property("location", of_type(Type::String));
    }
    let mut response = ResponseBuilder::new()
        .description(format!("Refused: `{}`.", names.join("`, `")))
        .content("application/problem+json", Content::new(Some(problem)));
    let passing = [RefusalCode::InProgress, RefusalCode::StoreUnavailable, RefusalCode::TimedOut];
    if passing.iter().any(|code| codes.contains(code)) {
        let header = HeaderBuilder::new()
            .schema(Some(of_type(Type::Integer)))
            .description(Some("Seconds to wait before a retry with the same key."));
        response = response.header("Retry-After", header.build());
    }
    response.build()
}
