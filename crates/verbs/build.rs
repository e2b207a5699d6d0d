//! Links the shared object under libibverbs' name, with the symbol versions of rdma-core.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

fn main() {
    println!("cargo::rerun-if-changed=build.rs");

    // The nodes are empty: `export!` puts each symbol in its node.
    let verbs = [0, 1].into_iter().chain(5..=18).map(|minor| format!("IBVERBS_1.{minor}"));
    let private = [34, 57, 59, 64, 65].map(|release| format!("IBVERBS_PRIVATE_{release}"));
    let cm = (0..=5).map(|minor| format!("RDMACM_1.{minor}"));
    let nodes: String = verbs.chain(private).chain(cm).map(|version| version + " {};\n").collect();
    let script = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR")).join("versions.map");
    fs::write(&script, nodes).expect("OUT_DIR is writable");
    link_with(&format!("-Wl,--version-script={}", script.display()));
    link_with("-Wl,-soname,libibverbs.so.1");
    // The progress thread runs our code, so `dlclose` must not unmap it.
    link_with("-Wl,-z,nodelete");

    // GNU ld refuses named versions beside the anonymous one that rustc writes.
    if let Some(directory) = bundled_lld() {
        link_with(&format!("-B{}", directory.display()));
    }
    link_with("-fuse-ld=lld");
}

fn link_with(argument: &str) {
    println!("cargo::rustc-link-arg-cdylib={argument}");
}

/// Where rustup's toolchains keep their lld. With any other toolchain the system's is used.
fn bundled_lld() -> Option<PathBuf> {
    let sysroot = Command::new(env::var_os("RUSTC")?).args(["--print", "sysroot"]).output().ok()?.stdout;
    let sysroot = Path::new(str::from_utf8(&sysroot).ok()?.trim_end());
    let directory = sysroot.join("lib/rustlib").join(env::var_os("HOST")?).join("bin/gcc-ld");
    directory.is_dir().then_some(directory)
}
