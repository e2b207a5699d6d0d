//! Embeds the shared object of a dependency, because `cargo install` installs nothing but executables.
//!
//! Cargo builds a dependency's `cdylib` beside its `rlib`, but on stable Rust it tells only the compiler
//! where that is. A procedural macro runs inside the compiler, and so can read its arguments. The
//! alternative, a second cargo run from a build script, would compile everything twice.

use std::path::PathBuf;
use std::{env, fs};

use proc_macro::TokenStream;

/// `shared_object!(name)` is a `&[u8]` that holds the `cdylib` of the dependency `name`.
///
/// It is empty under `cargo check`, `cargo doc` and editors, which build no libraries.
#[proc_macro]
pub fn shared_object(input: TokenStream) -> TokenStream {
    let expansion = match rlib_of(&input.to_string()) {
        Some(rlib) => format!("include_bytes!({:?})", rlib.with_extension("so")),
        None => "&[]".to_owned(),
    };
    expansion.parse().expect("the expansion is an expression")
}

/// Finds `--extern NAME=PATH.rlib`.
fn rlib_of(name: &str) -> Option<PathBuf> {
    let prefix = format!("{name}=");
    compiler_arguments()
        .filter_map(|argument| argument.strip_prefix(&prefix).map(PathBuf::from))
        .find(|path| path.extension().is_some_and(|extension| extension == "rlib"))
}

/// Cargo passes a very long command line as `@FILE`, with one argument a line.
fn compiler_arguments() -> impl Iterator<Item = String> {
    env::args_os().filter_map(|argument| argument.into_string().ok()).flat_map(|argument| {
        match argument.strip_prefix('@').and_then(|file| fs::read_to_string(file).ok()) {
            Some(lines) => lines.lines().map(str::to_owned).collect(),
            None => vec![argument],
        }
    })
}
