//! That this compiles shows that the latest release's examples do, against this tree.
//! `tests/released/run` takes them from git, and writes the list of modules.

#![allow(dead_code, clippy::all, reason = "they are only compiled, as they were released")]

include!("../../target/released/examples.rs");
