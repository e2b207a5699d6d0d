//! Any bytes as a simulator input: a scenario, a topology, flows, or a distribution of sizes.
//!
//! Each is read and its first run is built, but nothing is simulated.

#![no_main]

use std::sync::LazyLock;

use tempfile::TempDir;
use veroce_sim::{Batch, Scenario};

/// The scenarios that name the input as one of their files.
const READERS: [&str; 3] = [
    r#"fabric.topology = "input"
       workload.w = { kind = "permutation", size = "1MB" }"#,
    r#"fabric.topology = "fat-tree:4"
       workload.w = { kind = "flows", file = "input" }"#,
    r#"fabric.topology = "fat-tree:4"
       workload.w = { kind = "poisson", sizes = "input", load = "10%", duration = "10us" }"#,
];

static FOLDER: LazyLock<TempDir> = LazyLock::new(|| {
    let folder = TempDir::new().unwrap();
    for (index, reader) in READERS.iter().enumerate() {
        std::fs::write(folder.path().join(index.to_string()), format!("version = 1\n{reader}")).unwrap();
    }
    folder
});

/// Whether a scenario could name a file outside the folder, even by an escape.
fn could_stray(scenario: &[u8]) -> bool {
    scenario.iter().any(|byte| b"/\\".contains(byte))
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&which, input)) = bytes.split_first() else { return };
    let scenario = match usize::from(which % 4) {
        index @ 0..3 => index.to_string(),
        _ if could_stray(input) => return,
        _ => "input".into(),
    };
    std::fs::write(FOLDER.path().join("input"), input).unwrap();
    if let Err(error) = Scenario::load(&FOLDER.path().join(scenario)).and_then(|it| Batch::new(&it)) {
        assert!(!error.to_string().is_empty());
    }
});
