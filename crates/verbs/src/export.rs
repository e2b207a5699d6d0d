//! Exports functions under the versioned names that programs were linked against.

/// `export!("IBVERBS_1.1": ibv_alloc_pd, ibv_attach_mcast = unsupported)` exports `extern "C"`
/// functions that are in scope, each under its own name or under the name before the `=`.
///
/// rustc cannot version a symbol, so each export is a jump written in assembly.
macro_rules! export {
    ($version:literal: $($name:ident $(= $function:path)?),+ $(,)?) => {
        $($crate::export::export!(@one $version $name $($function)?);)+
    };
    (@one $version:literal $name:ident) => {
        $crate::export::export!(@one $version $name $name);
    };
    (@one $version:literal $name:ident $function:path) => {
        #[cfg(not(test))]
        std::arch::global_asm!(
            concat!(".pushsection .text.export.", stringify!($name), ",\"ax\",%progbits"),
            ".p2align 2",
            concat!(".globl export_", stringify!($name)),
            concat!(".type export_", stringify!($name), ",%function"),
            concat!("export_", stringify!($name), ":"),
            concat!($crate::export::jump!(), " {}"),
            concat!(".symver export_", stringify!($name), ",", stringify!($name), "@@", $version),
            ".popsection",
            sym $function,
        );
        #[cfg(test)]
        const _: *const () = $function as *const ();
    };
}
pub(crate) use export;

#[cfg(all(not(test), target_arch = "x86_64"))]
macro_rules! jump {
    () => {
        "jmp"
    };
}
#[cfg(all(not(test), target_arch = "aarch64"))]
macro_rules! jump {
    () => {
        "b"
    };
}
#[cfg(not(test))]
pub(crate) use jump;
