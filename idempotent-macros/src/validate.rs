//! Finds the mistakes that would otherwise compile, or fail somewhere unhelpful.

use proc_macro2::TokenStream;
use syn::{Attribute, Error, Expr, ExprLit, FnArg, ItemFn, Lit, LitStr, Pat, Result};

use crate::{
    declared::Kind,
    options::{Options, Setting},
};

pub fn is_named(attribute: &Attribute, name: &str) -> bool {
    attribute.path().segments.last().is_some_and(|segment| segment.ident == name)
}

pub fn handler(item: TokenStream) -> Result<ItemFn> {
    let handler: ItemFn = syn::parse2(item).map_err(|error| {
        Error::new(error.span(), "put `#[idempotent]` on an `async fn` handler")
    })?;
    if handler.sig.asyncness.is_none() {
        return Err(Error::new_spanned(handler.sig.fn_token, "make this handler an `async fn`"));
    }
    if let Some(second) = handler.attrs.iter().find(|it| is_named(it, "idempotent")) {
        return Err(Error::new_spanned(second, "put all options in one `#[idempotent]`"));
    }
    for input in &handler.sig.inputs {
        let FnArg::Typed(input) = input else {
            return Err(Error::new_spanned(input, "a handler takes no `self`: use `web::Data`"));
        };
        // actix-web-grants has already expanded, and put its check inside the body.
        if matches!(&*input.pat, Pat::Ident(it) if it.ident.to_string().starts_with("_auth_details_"))
        {
            return Err(Error::new_spanned(
                &handler.sig.ident,
                "a replay would skip this handler's permission check: \
                 put `#[idempotent]` above `#[protect]`",
            ));
        }
    }
    Ok(handler)
}

pub fn options(options: &Options) -> Result<()> {
    for (index, setting) in options.0.iter().enumerate() {
        if let Some(first) = options.0[..index].iter().find(|it| it.target() == setting.target()) {
            let message = format!("`{}` is already set: keep one of the two", first.name);
            return Err(Error::new(setting.name.span(), message));
        }
        value(setting)?;
    }
    if let (Some(header), Some(_)) = (options.find("header"), options.find("key")) {
        let message = "`key` takes the key from the arguments, so remove `header`";
        return Err(Error::new(header.name.span(), message));
    }
    if let (Some(formerly), Some(_)) = (options.find("formerly"), options.find("operation")) {
        let message = "`operation` already outlives a renamed route, so remove `formerly`";
        return Err(Error::new(formerly.name.span(), message));
    }
    if let (Some(ttl), None) = (options.find("business_ttl"), options.find("business_key")) {
        return Err(Error::new(ttl.name.span(), "add `business_key = ...`, or remove this"));
    }
    Ok(())
}

fn string(value: &Expr) -> Option<&LitStr> {
    match value {
        Expr::Lit(ExprLit { lit: Lit::Str(text), .. }) => Some(text),
        Expr::Group(from_macro) => string(&from_macro.expr),
        _ => None,
    }
}

/// The word of a choice that the value names, in any letter case.
pub fn chosen(value: &Expr, words: [&'static str; 2]) -> Option<&'static str> {
    let text = string(value)?.value();
    words.into_iter().find(|word| word.eq_ignore_ascii_case(&text))
}

fn is_route(text: &str) -> bool {
    text.trim().split_once(' ').is_some_and(|(_, path)| path.trim_start().starts_with('/'))
}

fn value(Setting { name, kind, example, value }: &Setting) -> Result<()> {
    let text = string(value).map(LitStr::value);
    let is_token = |c: char| c.is_ascii_alphanumeric() || "!#$%&'*+-.^_`|~".contains(c);
    let problem = match (kind, text) {
        (Kind::Choice { words, .. }, _) if chosen(value, *words).is_none() => {
            let [first, second] = words.map(str::to_lowercase);
            format!("takes \"{first}\" or \"{second}\"")
        }
        (Kind::Text, Some(text)) if text.is_empty() => "cannot be empty".to_owned(),
        (Kind::Text, Some(text)) if name == "header" && !text.chars().all(is_token) => {
            "takes a header name".to_owned()
        }
        (Kind::Text, Some(text)) if name == "formerly" && !is_route(&text) => {
            "takes a method and the old route's whole pattern".to_owned()
        }
        // One constant key or caller for every request is never what was meant.
        (Kind::Value | Kind::Function | Kind::Hook, Some(_)) => {
            "takes an expression without quotes".to_owned()
        }
        (Kind::Time { .. } | Kind::Bytes | Kind::Flag, Some(_)) => "takes no quotes".to_owned(),
        _ => return Ok(()),
    };
    Err(Error::new_spanned(value, format!("`{name}` {problem}, as in `{name} = {example}`")))
}
