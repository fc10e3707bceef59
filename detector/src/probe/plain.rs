//! A wrapper that makes `detector-common`'s types `aya::Pod`, since that crate cannot depend on aya.

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Plain<T>(pub T);

// SAFETY: used only for `detector-common`'s types, which have no padding. Those read back hold only integers.
unsafe impl<T: Copy + 'static> aya::Pod for Plain<T> {}
