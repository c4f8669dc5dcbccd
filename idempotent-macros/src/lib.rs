//! The `#[idempotent]` attribute. Use it through `idempotent-actix`, which documents it.

mod expand;
mod options;
mod validate;

use proc_macro::TokenStream;
use quote::ToTokens;

/// Makes an actix-web handler safe to retry.
#[proc_macro_attribute]
pub fn idempotent(arguments: TokenStream, item: TokenStream) -> TokenStream {
    try_expand(arguments.into(), item.clone().into())
        .unwrap_or_else(|error| {
            // The function is emitted as written, so that editors keep working inside it.
            let mut tokens = error.into_compile_error();
            proc_macro2::TokenStream::from(item).to_tokens(&mut tokens);
            tokens
        })
        .into()
}

fn try_expand(
    arguments: proc_macro2::TokenStream,
    item: proc_macro2::TokenStream,
) -> syn::Result<proc_macro2::TokenStream> {
    let options = syn::parse2(arguments.clone())?;
    let handler = validate::handler(item)?;
    validate::options(&options)?;
    Ok(expand::below_instrument(&arguments, &handler)
        .unwrap_or_else(|| expand::handler(&options, handler)))
}
