//! The part of Slurm's `spank.h` that the plugin uses, which has not changed from 22.05 on.

use std::ffi::{CStr, CString, c_char, c_int, c_void};

const ITEM_JOB_ID: c_int = 2;
const ITEM_STEP_ID: c_int = 3;
const ITEM_JOB_ARGV: c_int = 9;
const ITEM_TASK_GLOBAL_ID: c_int = 12;
/// The batch, extern and interactive steps have numbers from here up.
const FIRST_SPECIAL_STEP: u32 = 0xffff_fff0;
const MAX_VARIABLE_BYTES: usize = 64 * 1024;

pub type OptionCallback = unsafe extern "C" fn(value: c_int, argument: *const c_char, remote: c_int) -> c_int;

#[repr(C)]
struct SpankOption {
    name: *const c_char,
    argument_name: *const c_char,
    usage: *const c_char,
    has_argument: c_int,
    value: c_int,
    callback: OptionCallback,
}

unsafe extern "C" {
    safe fn spank_context() -> c_int;
    fn spank_option_register(spank: Spank, option: *mut SpankOption) -> c_int;
    fn spank_get_item(spank: Spank, item: c_int, ...) -> c_int;
    fn spank_getenv(spank: Spank, name: *const c_char, buffer: *mut c_char, length: c_int) -> c_int;
    fn spank_setenv(spank: Spank, name: *const c_char, value: *const c_char, overwrite: c_int) -> c_int;
    fn spank_job_control_setenv(spank: Spank, name: *const c_char, value: *const c_char, overwrite: c_int) -> c_int;
}

#[derive(Clone, Copy, PartialEq)]
pub enum Context {
    /// srun
    Local,
    /// slurmstepd
    Remote,
    /// sbatch and salloc
    Allocator,
    Other,
}

pub fn context() -> Context {
    match spank_context() {
        1 => Context::Local,
        2 => Context::Remote,
        3 => Context::Allocator,
        _ => Context::Other,
    }
}

/// The handle that Slurm passes to a callback. Nothing else can make one, so it is valid wherever it is seen.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Spank(*mut c_void);

fn c_string(text: &str) -> CString {
    CString::new(text).unwrap_or_default()
}

/// # Safety
///
/// `items` points to `count` valid strings.
pub unsafe fn strings(count: c_int, items: *const *const c_char) -> Vec<String> {
    // SAFETY: the caller's promise.
    (0..count.max(0) as usize)
        .map(|index| unsafe { CStr::from_ptr(*items.add(index)) }.to_string_lossy().into_owned())
        .collect()
}

impl Spank {
    /// Adds an option whose argument may be left out.
    pub fn register(
        self,
        name: &'static CStr,
        argument: &'static CStr,
        usage: &'static CStr,
        value: c_int,
        callback: OptionCallback,
    ) {
        let (name, argument_name, usage) = (name.as_ptr(), argument.as_ptr(), usage.as_ptr());
        let mut option = SpankOption { name, argument_name, usage, has_argument: 2, value, callback };
        // SAFETY: Slurm copies the option, whose strings are static.
        unsafe { spank_option_register(self, &raw mut option) };
    }

    fn number(self, item: c_int) -> Option<u32> {
        let mut number = 0u32;
        // SAFETY: each item that is passed here stores one `uint32_t`.
        (unsafe { spank_get_item(self, item, &raw mut number) } == 0).then_some(number)
    }

    pub fn job(self) -> Option<u32> {
        self.number(ITEM_JOB_ID)
    }

    /// `None` unless srun started the step.
    pub fn step(self) -> Option<u32> {
        self.number(ITEM_STEP_ID).filter(|&step| step < FIRST_SPECIAL_STEP)
    }

    pub fn is_first_task(self) -> bool {
        self.number(ITEM_TASK_GLOBAL_ID).is_none_or(|task| task == 0)
    }

    pub fn program(self) -> Option<String> {
        let (mut count, mut items): (c_int, *const *const c_char) = (0, std::ptr::null());
        // SAFETY: this item stores a count and an array of that many strings.
        unsafe {
            (spank_get_item(self, ITEM_JOB_ARGV, &raw mut count, &raw mut items) == 0)
                .then(|| strings(count.min(1), items).pop())?
        }
    }

    /// The job's whole environment, as `NAME=VALUE`.
    pub fn environment(self) -> Vec<String> {
        let mut items: *const *const c_char = std::ptr::null();
        // SAFETY: the item after the arguments stores an array of strings that ends with a null pointer.
        unsafe {
            if spank_get_item(self, ITEM_JOB_ARGV + 1, &raw mut items) != 0 || items.is_null() {
                return Vec::new();
            }
            strings((0..).take_while(|&index| !(*items.add(index)).is_null()).count() as c_int, items)
        }
    }

    pub fn variable(self, name: &str) -> Option<String> {
        let mut buffer = vec![0u8; MAX_VARIABLE_BYTES];
        // SAFETY: the name is a valid string, and the buffer is as long as is said.
        let result =
            unsafe { spank_getenv(self, c_string(name).as_ptr(), buffer.as_mut_ptr().cast(), buffer.len() as c_int) };
        Some(CStr::from_bytes_until_nul(&buffer).ok().filter(|_| result == 0)?.to_string_lossy().into_owned())
    }

    pub fn set_variable(self, name: &str, value: &str, overwrite: bool) {
        // SAFETY: both are valid strings, which Slurm copies.
        unsafe { spank_setenv(self, c_string(name).as_ptr(), c_string(value).as_ptr(), overwrite.into()) };
    }

    /// Reaches the prolog as `SPANK_<name>`.
    pub fn set_prolog_variable(self, name: &str, value: &str) -> bool {
        // SAFETY: as above.
        unsafe { spank_job_control_setenv(self, c_string(name).as_ptr(), c_string(value).as_ptr(), 1) == 0 }
    }
}
