//! Runs kernels on the first GPU with only the driver's library.

use std::ffi::{CStr, c_int, c_uint, c_void};
use std::ptr::null_mut;

use anyhow::{Context, Result, ensure};
use libloading::Library;

/// `sweep` adds one to a word for each thread. `wait` ends once the first word is not zero.
const KERNELS: &CStr = c"
.version 6.0
.target sm_52
.address_size 64

.visible .entry sweep(.param .u64 words)
{
    .reg .b32 %block, %size, %thread, %index, %value;
    .reg .b64 %start, %address;
    ld.param.u64 %start, [words];
    mov.u32 %block, %ctaid.x;
    mov.u32 %size, %ntid.x;
    mov.u32 %thread, %tid.x;
    mad.lo.u32 %index, %block, %size, %thread;
    mad.wide.u32 %address, %index, 4, %start;
    ld.u32 %value, [%address];
    add.u32 %value, %value, 1;
    st.u32 [%address], %value;
    ret;
}

.visible .entry wait(.param .u64 words)
{
    .reg .pred %unset;
    .reg .b32 %value;
    .reg .b64 %address;
    ld.param.u64 %address, [words];
again:
    ld.volatile.u32 %value, [%address];
    setp.eq.u32 %unset, %value, 0;
    @%unset bra again;
    ret;
}
";
/// More than any GPU's cache holds.
const BYTES: usize = 512 << 20;
const THREADS_IN_BLOCK: c_uint = 256;

type Handle = *mut c_void;

/// Calls a function of the driver, and fails unless it returns zero.
macro_rules! call {
    ($library:expr, $name:literal $(, $value:expr => $kind:ty)*) => {{
        // SAFETY: the types are those of `cuda.h`, and each pointer outlives the call.
        let result = unsafe { $library.get::<unsafe extern "C" fn($($kind),*) -> c_int>($name.as_bytes())?($($value),*) };
        ensure!(result == 0, "{} failed with CUDA error {result}", $name);
    }};
}

pub struct Gpu {
    driver: Library,
    module: Handle,
    words: u64,
}

impl Gpu {
    pub fn open() -> Result<Self> {
        // SAFETY: loading NVIDIA's driver has no precondition.
        let driver = unsafe { Library::new("libcuda.so.1") }.context("this takes an NVIDIA GPU and its driver")?;
        let (mut device, mut context, mut module, mut words) = (0, null_mut(), null_mut(), 0);
        call!(driver, "cuInit", 0 => c_uint);
        call!(driver, "cuDeviceGet", &mut device => *mut c_int, 0 => c_int);
        call!(driver, "cuDevicePrimaryCtxRetain", &mut context => *mut Handle, device => c_int);
        call!(driver, "cuCtxSetCurrent", context => Handle);
        call!(driver, "cuModuleLoadData", &mut module => *mut Handle, KERNELS.as_ptr().cast() => *const c_void);
        call!(driver, "cuMemAlloc_v2", &mut words => *mut u64, BYTES => usize);
        call!(driver, "cuMemsetD8_v2", words => u64, 0 => u8, BYTES => usize);
        Ok(Self { driver, module, words })
    }

    pub fn sweep_memory(&self) -> Result<()> {
        self.run(c"sweep", (BYTES / 4) as c_uint / THREADS_IN_BLOCK)
    }

    /// As a collective does whose other ranks never come.
    pub fn wait_for_ever(&self) -> Result<()> {
        self.run(c"wait", 8)
    }

    fn run(&self, kernel: &CStr, blocks: c_uint) -> Result<()> {
        let (mut function, mut words) = (null_mut(), self.words);
        let mut parameters: [Handle; 1] = [(&raw mut words).cast()];
        call!(self.driver, "cuModuleGetFunction", &mut function => *mut Handle, self.module => Handle, kernel.as_ptr().cast() => *const c_void);
        call!(self.driver, "cuLaunchKernel", function => Handle,
            blocks => c_uint, 1 => c_uint, 1 => c_uint, THREADS_IN_BLOCK => c_uint, 1 => c_uint, 1 => c_uint,
            0 => c_uint, null_mut() => Handle, parameters.as_mut_ptr() => *mut Handle, null_mut() => *mut Handle);
        call!(self.driver, "cuCtxSynchronize");
        Ok(())
    }
}
