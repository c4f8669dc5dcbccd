//! A renamed route names and compares its requests as the old route did.

use actix_web::HttpRequest;
use compact_str::{CompactString, format_compact};
use idempotent_core::Refusal;
use idempotent_core::adapter::refuse;

/// The old route's operation, from its method and pattern in any spacing and letter case.
pub(crate) fn operation(formerly: &str) -> Result<CompactString, Refusal> {
    let (method, pattern) = formerly.trim().split_once(' ').unwrap_or_default();
    match pattern.trim_start() {
        pattern if pattern.starts_with('/') => {
            Ok(format_compact!("{} {pattern}", method.to_ascii_uppercase()))
        }
        _ => Err(refuse::not_configured(
            "`formerly` takes a method and the old route's whole pattern, as in \"POST /old/{id}\"",
        )),
    }
}

/// The path that this request would have had on the old route.
pub(crate) fn path(operation: &str, request: &HttpRequest) -> Result<String, Refusal> {
    let (mut path, mut names) = (String::new(), Vec::new());
    let mut rest = operation.split_once(' ').unwrap_or_default().1;
    while let Some((before, inside)) = rest.split_once('{') {
        // A parameter's regular expression may have braces of its own.
        let mut depth = 1_usize;
        let closes = |c| {
            depth = depth + usize::from(c == '{') - usize::from(c == '}');
            depth == 0
        };
        let (parameter, after) = inside.split_once(closes).unwrap_or((inside, ""));
        let name = parameter.split(':').next().unwrap_or_default();
        path.extend([before, request.match_info().get(name).unwrap_or_default()]);
        names.push(name);
        rest = if after == "*" { "" } else { after };
    }
    let mut own = Vec::from_iter(request.match_info().iter().map(|(name, _)| name));
    own.sort_unstable();
    names.sort_unstable();
    if own != names {
        return Err(refuse::not_configured(format!(
            "`formerly` has the parameters {names:?}, and the route has {own:?}: \
             give the new route the old one's parameters, under the same names"
        )));
    }
    Ok(path + rest)
}
