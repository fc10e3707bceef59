//! The programs. A back end is `syscall` or `vfs`, together with the five modules that both share.

mod exec;
mod io_uring;
mod mappings;
mod resume;
mod syscall;
mod vfs;
mod waits;
