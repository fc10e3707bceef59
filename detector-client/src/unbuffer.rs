//! Output that sits in a program's own buffer is invisible to the kernel. These variables make it come out.

/// For Python and gfortran. Each is set only if the user has not set it.
pub const VARIABLES: [(&str, &str); 2] = [("PYTHONUNBUFFERED", "1"), ("GFORTRAN_UNBUFFERED_PRECONNECTED", "y")];

/// Where distributions keep the library behind coreutils' `stdbuf`.
const LIBSTDBUF: [&str; 4] = [
    "/usr/libexec/coreutils/libstdbuf.so",
    "/usr/lib/x86_64-linux-gnu/coreutils/libstdbuf.so",
    "/usr/lib64/coreutils/libstdbuf.so",
    "/usr/lib/coreutils/libstdbuf.so",
];

/// The variables that `stdbuf -oL` would set, given the present `LD_PRELOAD`. `None` if coreutils lacks the library.
pub fn line_buffering(preload: Option<&str>) -> Option<[(&'static str, String); 2]> {
    let library = LIBSTDBUF.into_iter().find(|path| std::path::Path::new(path).exists())?;
    let preload = match preload {
        Some(others) if others.contains(library) => others.to_owned(),
        Some(others) if !others.is_empty() => format!("{others}:{library}"),
        _ => library.to_owned(),
    };
    Some([("LD_PRELOAD", preload), ("_STDBUF_O", "L".to_owned())])
}
