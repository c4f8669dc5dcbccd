//! Rewrites the handler around one call into idempotent-actix.

use proc_macro2::{Span, TokenStream};
use quote::{format_ident, quote, quote_spanned};
use syn::{
    AttrStyle, Expr, FnArg, Ident, ItemFn, Pat, PatIdent, ReturnType, Type, TypeImplTrait,
    TypeParamBound, parse_quote,
    spanned::Spanned,
    visit_mut::{self, VisitMut},
};

use crate::{
    declared::{DAY, Kind},
    options::{Options, Setting},
    validate::{chosen, is_named},
};

/// The most extractors that actix gives a handler.
const MAX_EXTRACTORS: usize = 16;

/// Lets `#[instrument]` expand first, so that its `ret` and `err` see the declared return type.
pub fn below_instrument(arguments: &TokenStream, handler: &ItemFn) -> Option<TokenStream> {
    let index = handler.attrs.iter().position(|it| is_named(it, "instrument"))?;
    let mut handler = handler.clone();
    let instrument = handler.attrs.remove(index);
    Some(quote!(#instrument #[::idempotent_actix::idempotent(#arguments)] #handler))
}

pub fn handler(options: &Options, mut handler: ItemFn) -> TokenStream {
    let runtime = quote!(::idempotent_actix::__private);
    let entry = Ident::new("idempotent_entry", Span::mixed_site());
    let route = Ident::new("idempotent_route", Span::mixed_site());
    let signature = &mut handler.sig;

    let captures = captures(signature.inputs.iter_mut());
    // Each bound goes where the user's are, since clippy warns of bounds in two places.
    let mut statics = Vec::new();
    for parameter in signature.generics.type_params_mut() {
        if parameter.bounds.is_empty() {
            statics.push(parameter.ident.clone());
        } else {
            parameter.bounds.push(parse_quote!('static));
        }
    }
    for name in statics {
        signature.generics.make_where_clause().predicates.push(parse_quote!(#name: 'static));
    }

    // It goes first, so that it can tap the body before any other extractor takes it.
    let taps_body = options.find("fingerprint").is_none();
    let entry_type = quote!(#runtime::Entry<#taps_body>);
    let is_full = signature.inputs.len() == MAX_EXTRACTORS;
    match signature.inputs.first_mut() {
        Some(FnArg::Typed(first)) if is_full => {
            let (pattern, declared) = (&first.pat, &first.ty);
            (*first.pat, *first.ty) =
                (parse_quote!((#entry, #pattern)), parse_quote!((#entry_type, #declared)));
        }
        _ => signature.inputs.insert(0, parse_quote!(#entry: #entry_type)),
    }

    let output = std::mem::replace(&mut signature.output, parse_quote!(-> #runtime::HttpResponse));
    let output_span = match &output {
        ReturnType::Default => signature.ident.span(),
        ReturnType::Type(_, declared) => declared.span(),
    };
    let mut output = match output {
        ReturnType::Default => parse_quote!(()),
        ReturnType::Type(_, declared) => *declared,
    };
    let mut inferred = Inferred(Vec::new());
    inferred.visit_type_mut(&mut output);
    let traits = inferred.0;

    let constants = options.0.iter().filter_map(constant);
    let function = handler.sig.ident.to_string();
    let registered = quote!({
        struct IdempotentHandler;
        const IDEMPOTENT_OPTIONS: &#runtime::Options =
            &#runtime::Options { #(#constants,)* ..#runtime::Options::UNSET };
        static IDEMPOTENT_HANDLER: #runtime::Handler = #runtime::Handler::new(
            #function,
            ::core::any::type_name::<IdempotentHandler>,
            IDEMPOTENT_OPTIONS,
        );
        #runtime::submit!(#runtime::Registered(&IDEMPOTENT_HANDLER));
        &IDEMPOTENT_HANDLER
    });
    let values = options.0.iter().filter_map(value);
    let (inner, outer): (Vec<_>, _) =
        handler.attrs.iter().partition(|it| matches!(it.style, AttrStyle::Inner(_)));
    let (visibility, signature, body) = (&handler.vis, &handler.sig, &handler.block.stmts);
    let body = quote!(async move {
        // Never taken: it gives `?` and `return` the declared type.
        if let ::core::option::Option::Some(output) = ::core::option::Option::None::<#output> {
            return output;
        }
        #(#captures)*
        #(#body)*
    });
    let (run, body) = match options.find("recover") {
        None => (quote_spanned!(output_span=> ::idempotent_actix::__private::run), body),
        // It borrows the arguments before the body takes them.
        Some(Setting { value, .. }) => {
            let asker = Ident::new("idempotent_asker", Span::mixed_site());
            let ask = quote_spanned!(value.span()=> #asker.ask(#value));
            let ask_then_body = quote!(move |#asker: #runtime::Asker| async move {
                if #asker.is_asking() {
                    #ask.await;
                }
                (#body,)
            });
            (
                quote_spanned!(output_span=> ::idempotent_actix::__private::run_or_recover),
                ask_then_body,
            )
        }
    };
    quote! {
        #(#outer)*
        #visibility #signature {
            #(#inner)*
            // Keeps the user's imports of these traits in use.
            #(#[allow(unused_imports)] use #traits as _;)*
            let #route = #runtime::RouteValues::default()#(#values)*;
            #run(#entry, #registered, #route, #body).await
        }
    }
}

/// Statements that move every argument into the body. Without them, a guard that the body never
/// names would be dropped when the client goes, while the body still runs.
fn captures<'a>(inputs: impl Iterator<Item = &'a mut FnArg>) -> Vec<TokenStream> {
    let mut captures = Vec::new();
    for (index, input) in inputs.enumerate() {
        let FnArg::Typed(input) = input else { continue };
        if matches!(*input.pat, Pat::Wild(_)) {
            let name = format_ident!("unnamed_{index}", span = Span::mixed_site());
            *input.pat = parse_quote!(#name);
        }
        Static.visit_type_mut(&mut input.ty);
        let mut bindings = Bindings(Vec::new());
        bindings.visit_pat_mut(&mut input.pat);
        let conditions: Vec<_> = input.attrs.iter().filter(|it| is_named(it, "cfg")).collect();
        captures.extend(bindings.0.iter().map(|name| quote!(#(#conditions)* let _ = &#name;)));
    }
    captures
}

/// The field of the constant options that a setting fills.
fn constant(setting: &Setting) -> Option<TokenStream> {
    let Setting { name, value, .. } = setting;
    let number = |least: u8, most: u64| {
        let (message, least, most) = (
            format!("`{name}` must be from {least} to {most}"),
            i128::from(least),
            i128::from(most),
        );
        // With the macro's own span, the cast sets off none of the user's lints.
        let checked = quote!(NUMBER.unsigned_abs() as u64);
        // A constant of its own, so that a failure points at the value.
        quote_spanned!(value.span()=> {
            const NUMBER: i128 = ::idempotent_actix::__private::whole_number(#value) as i128;
            match NUMBER {
                #least..=#most => #checked,
                _ => ::core::panic!(#message),
            }
        })
    };
    let filled = match setting.kind {
        Kind::Time { millis, least, .. } => {
            let count = number(least, 3650 * DAY / millis);
            quote!(::core::time::Duration::from_millis(u64::saturating_mul(#count, #millis)))
        }
        Kind::Bytes => {
            let count = number(0, u32::MAX.into());
            quote!(#count as usize)
        }
        Kind::Flag => quote!(#value),
        Kind::Text => quote!(::std::borrow::Cow::Borrowed(#value)),
        Kind::Choice { of, words } => {
            let (of, word) = (format_ident!("{of}"), format_ident!("{}", chosen(value, words)?));
            quote!(::idempotent_actix::#of::#word)
        }
        Kind::Value | Kind::Function | Kind::Hook => return None,
    };
    let field = setting.target();
    Some(quote!(#field: ::core::option::Option::Some(#filled)))
}

/// The call that hands an expression's value to the route.
fn value(Setting { name, kind, value, .. }: &Setting) -> Option<TokenStream> {
    let argument = match (kind, value) {
        // Each element is borrowed, so that `(user.tenant, user.name)` moves nothing.
        (Kind::Value, Expr::Tuple(tuple)) => {
            let elements = tuple.elems.iter();
            quote_spanned!(value.span()=> &(#(&(#elements),)*))
        }
        (Kind::Value, _) => quote_spanned!(value.span()=> &(#value)),
        (Kind::Hook, _) => quote!(#value),
        _ => return None,
    };
    Some(quote!(.#name(#argument)))
}

/// Collects the names that a pattern binds.
struct Bindings(Vec<Ident>);

impl VisitMut for Bindings {
    fn visit_pat_ident_mut(&mut self, pattern: &mut PatIdent) {
        let mut name = pattern.ident.clone();
        name.set_span(name.span().located_at(Span::call_site()));
        self.0.push(name);
        visit_mut::visit_pat_ident_mut(self, pattern);
    }
}

/// Replaces `impl Trait` with `_`, where a type may not be opaque, and collects the traits.
struct Inferred(Vec<Ident>);

impl VisitMut for Inferred {
    fn visit_type_mut(&mut self, declared: &mut Type) {
        let Type::ImplTrait(opaque) = declared else {
            return visit_mut::visit_type_mut(self, declared);
        };
        self.0.extend(opaque.bounds.iter().filter_map(|bound| match bound {
            TypeParamBound::Trait(bound) if bound.path.leading_colon.is_none() => {
                let first = &bound.path.segments.first()?.ident;
                (first != "self" && first != "super").then(|| first.clone())
            }
            _ => None,
        }));
        *declared = parse_quote!(_);
    }
}

/// Adds `'static` to `impl Trait` arguments, since the body may outlive its request.
struct Static;

impl VisitMut for Static {
    fn visit_type_impl_trait_mut(&mut self, declared: &mut TypeImplTrait) {
        declared.bounds.push(parse_quote!('static));
    }
}
