//! utoipa's traits, for whichever version the parent module names.

use std::collections::BTreeMap;

use idempotent_core::RefusalCode;

use super::utoipa::{
    IntoParams, IntoResponses, Modify,
    openapi::{
        Content, Header, ObjectBuilder, OpenApi, RefOr, Required, Response, ResponseBuilder, Type,
        path::{Operation, Parameter, ParameterBuilder, ParameterIn},
    },
};
use crate::openapi::{CODES, KeyHeader, OptionalKeyHeader, Refusals};

const KEY: &str = "Idempotency-Key";
const PROBLEM: &str = "application/problem+json";
const REFUSED: &str = "Refused:";

fn of_type(kind: Type) -> ObjectBuilder {
    ObjectBuilder::new().schema_type(kind)
}

/// It has no example, because Swagger would send that one key with every request.
fn key_header(required: Required) -> Vec<Parameter> {
    let parameter = ParameterBuilder::new()
        .name(KEY)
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
        by_status().map(|(status, response)| (status, response.into())).collect()
    }
}

impl Modify for Refusals {
    fn modify(&self, document: &mut OpenApi) {
        for path in document.paths.paths.values_mut() {
            let operations = [&mut path.post, &mut path.put, &mut path.patch, &mut path.delete];
            for operation in operations.into_iter().flatten().filter(|it| is_protected(it)) {
                for (status, refusals) in by_status() {
                    match operation.responses.responses.get_mut(&status) {
                        Some(RefOr::T(own)) => add(refusals, own),
                        // Other operations share it.
                        Some(RefOr::Ref(_)) => {}
                        None => _ = operation.responses.responses.insert(status, refusals.into()),
                    }
                }
            }
        }
    }
}

/// It reads the JSON, which is the same in each version of utoipa.
fn is_protected(operation: &Operation) -> bool {
    let operation = serde_json::to_value(operation).unwrap_or_default();
    let mut parameters = operation["parameters"].as_array().into_iter().flatten();
    let mut responses = operation["responses"].as_object().into_iter().flat_map(|it| it.values());
    parameters.any(|it| it["name"] == KEY)
        || responses.any(|it| it["description"].as_str().is_some_and(|it| it.starts_with(REFUSED)))
}

fn add(refusals: Response, own: &mut Response) {
    if own.description.contains(&refusals.description) {
        return;
    }
    own.description = format!("{}\n\n{}", own.description, refusals.description).trim().to_owned();
    for (content_type, content) in refusals.content {
        own.content.entry(content_type).or_insert(content);
    }
    for (name, header) in refusals.headers {
        own.headers.entry(name).or_insert(header);
    }
}

fn by_status() -> impl Iterator<Item = (String, Response)> {
    let groups = CODES.chunk_by(|one, next| one.status() == next.status());
    groups.map(|codes| (codes[0].status().to_string(), response(codes)))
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
        .description(format!("{REFUSED} `{}`.", names.join("`, `")))
        .content(PROBLEM, Content::new(Some(problem)));
    let passing = [RefusalCode::InProgress, RefusalCode::StoreUnavailable, RefusalCode::TimedOut];
    if passing.iter().any(|code| codes.contains(code)) {
        let mut header = Header::new(of_type(Type::Integer));
        header.description = Some("Seconds to wait before a retry with the same key.".into());
        response = response.header("Retry-After", header);
    }
    response.build()
}
