//! What `idempotent-actix` makes of the declared options, besides the attribute.

use proc_macro2::TokenStream;
use quote::{format_ident, quote};

use crate::declared::{Declared, Kind, OPTIONS};

/// The options that differ only in their unit.
fn groups() -> impl Iterator<Item = &'static [Declared]> {
    OPTIONS.chunk_by(|_, next| next.meaning.is_empty())
}

/// The field that an option sets, and its type. An expression has none.
fn field(option: &Declared) -> Option<(syn::Ident, TokenStream)> {
    let (name, kind) = match option.kind {
        Kind::Time { field, .. } => (field, quote!(::std::time::Duration)),
        Kind::Bytes => (option.name, quote!(usize)),
        Kind::Flag => (option.name, quote!(bool)),
        Kind::Text => (option.name, quote!(::std::borrow::Cow<'static, str>)),
        Kind::Choice { of, .. } => {
            let of = format_ident!("{of}");
            (option.name, quote!(crate::#of))
        }
        Kind::Value | Kind::Function | Kind::Hook => return None,
    };
    Some((format_ident!("{name}"), kind))
}

pub fn options_struct() -> TokenStream {
    let (names, kinds): (Vec<_>, Vec<_>) = groups().filter_map(|group| field(&group[0])).unzip();
    quote! {
        /// Each option, where it is set.
        #[derive(Clone, Debug)]
        pub struct Options { #(#[doc(hidden)] pub #names: Option<#kinds>,)* }

        impl Options {
            /// Nothing set.
            pub const UNSET: Self = Self { #(#names: None,)* };
        }
    }
}

/// For a type that has `options_mut`.
pub fn setters() -> TokenStream {
    let all = groups().flat_map(|group| group.iter().map(move |option| (option, &group[0])));
    let setters =
        all.filter(|(option, _)| !option.is_for_a_route()).filter_map(|(option, first)| {
            let ((field, kind), name) = (field(option)?, format_ident!("{}", option.name));
            let (kind, value) = match option.kind {
                Kind::Time { millis, .. } => {
                    (quote!(u64), quote!(#kind::from_millis(value.saturating_mul(#millis))))
                }
                Kind::Text => (quote!(impl AsRef<str>), quote!(value.as_ref().to_owned().into())),
                _ => (kind, quote!(value)),
            };
            let docs = format!("{} Default: {}.", first.meaning, first.default);
            Some(quote! {
                #[doc = #docs]
                pub fn #name(mut self, value: #kind) -> Self {
                    self.options_mut().#field = Some(#value);
                    self
                }
            })
        });
    quote!(#(#setters)*)
}

pub fn table() -> String {
    let row = |group: &[Declared]| {
        let names = Vec::from_iter(group.iter().map(|option| format!("`{}`", option.name)));
        format!("| {} | {} | {} |\n", names.join(", "), group[0].default, group[0].meaning)
    };
    ["| Option | Default | Meaning |\n|---|---|---|\n".to_owned()]
        .into_iter()
        .chain(groups().map(row))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(path: &str) -> String {
        std::fs::read_to_string(format!("{}/../{path}", env!("CARGO_MANIFEST_DIR"))).unwrap()
    }

    #[test]
    fn the_attribute_the_filter_and_the_docs_have_the_same_options() {
        assert!(read("docs/options.md").contains(&table()), "put this in it:\n{}", table());
        let filter = read("idempotent-actix/src/filter.rs") + &setters().to_string();
        for Declared { name, .. } in OPTIONS {
            let is_method = |end| filter.contains(&format!("pub fn {name}{end}"));
            assert!(["(", " (", "<"].into_iter().any(is_method), "the filter lacks `{name}`");
        }
    }
}
