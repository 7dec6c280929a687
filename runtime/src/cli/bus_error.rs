//! Reading a mapped file beyond its end raises SIGBUS. That happens if the file is cut while a kernel reads it, and
//! would otherwise end the process without a word.

use std::ffi::c_int;

const MESSAGE: &str = "error: a file that was in use was overwritten, or can no longer be read; start again once it is whole. To replace a file that is in use, write the new one beside it and `mv` that over it\n";

pub fn explain() {
    // SAFETY: the handler has the type that `signal` expects, and makes only calls that a handler may make.
    unsafe { libc::signal(libc::SIGBUS, stop as extern "C" fn(c_int) as libc::sighandler_t) };
}

extern "C" fn stop(_: c_int) {
    // SAFETY: these three are async-signal-safe, and the message is static. The alarm ends a write that nobody reads.
    unsafe {
        libc::alarm(1);
        libc::write(libc::STDERR_FILENO, MESSAGE.as_ptr().cast(), MESSAGE.len());
        libc::_exit(1);
    }
}
