//! The programs. A back end is `syscall` or `vfs`, together with the three modules that both share.

mod io_uring;
mod mappings;
mod resume;
mod syscall;
mod vfs;
