//! The commands' allocator. With it, a start reads a large vocabulary in two thirds of the time.

pub use mimalloc::MiMalloc;

/// It would otherwise reserve a gibibyte at a time, which `ulimit -d` counts as used.
const RESERVED_KIB: std::ffi::c_long = 32 << 10;

pub extern "C" fn configure() {
    mimalloc::option_set(mimalloc::sys::mi_option_arena_reserve, RESERVED_KIB);
}

/// Installs it in a binary. Rust allocates before `main`, so the C runtime is asked to configure it.
#[doc(hidden)]
#[macro_export]
macro_rules! install_allocator {
    () => {
        #[global_allocator]
        static ALLOCATOR: $crate::cli::allocator::MiMalloc = $crate::cli::allocator::MiMalloc;

        // SAFETY: the function has the type that this section holds, and only stores a number.
        #[unsafe(link_section = ".init_array")]
        #[used]
        static CONFIGURE_ALLOCATOR: extern "C" fn() = $crate::cli::allocator::configure;
    };
}
