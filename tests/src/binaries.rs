//! Finds the programs under test, and builds them first so that they are never stale.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use serde_json::Value;

/// One of the workspace's programs. `CERTMINE_BINARIES` names a directory of ready-made ones.
pub fn binary(name: &str) -> PathBuf {
    static DIRECTORY: LazyLock<PathBuf> =
        LazyLock::new(|| env::var_os("CERTMINE_BINARIES").map_or_else(build, PathBuf::from));
    DIRECTORY.join(name)
}

pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("the crate is in a workspace")
}

/// Cargo, as it would run from a shell at the top of the workspace.
pub fn cargo() -> Command {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(workspace());
    // Build scripts watch these, and would run again.
    for (name, _) in env::vars_os() {
        let prefixes = ["CARGO_PKG_", "CARGO_MANIFEST_"];
        if prefixes.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            cargo.env_remove(name);
        }
    }
    cargo
}

fn build() -> PathBuf {
    let output = cargo()
        .args(["build", "--workspace", "--bins", "--message-format=json-render-diagnostics"])
        .args((!cfg!(debug_assertions)).then_some("--release"))
        .stderr(Stdio::inherit())
        .output()
        .expect("cargo runs");
    assert!(output.status.success(), "the programs do not build");
    serde_json::Deserializer::from_slice(&output.stdout)
        .into_iter::<Value>()
        .find_map(|message| Some(Path::new(message.ok()?["executable"].as_str()?).parent()?.into()))
        .expect("cargo names the programs that it built")
}
