//! A small client of whichever CUDA driver the process finds, real or simulated.
//!
//! Errors are the driver's own codes. Handles are not tracked, so that tests can break rules on
//! purpose; give a real driver only live ones.

mod gate;
mod host;

use std::mem::MaybeUninit;
use std::sync::OnceLock;

pub use gate::Gate;
pub use host::Host;
use libloading::Library;

use crate::install::DRIVER_NAMES;

/// A value, or the driver's error code.
pub type Result<T = ()> = std::result::Result<T, i32>;

/// The code given when the library or the symbol is missing. No driver returns it.
pub const MISSING: i32 = -1;

macro_rules! handles {
    ($($name:ident)*) => {$(
        #[doc = concat!("A raw `CU", stringify!($name), "` handle.")]
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(transparent)]
        pub struct $name(pub usize);
    )*};
}

handles!(Context Stream Event Graph);

impl Stream {
    /// The current context's legacy stream.
    pub const LEGACY: Self = Self(0);
    /// The calling thread's default stream.
    pub const PER_THREAD: Self = Self(2);
}

/// An interprocess handle of memory or of an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct IpcHandle(pub [u8; 64]);

/// The address of one of the driver's exports.
pub fn symbol(name: &str) -> Result<*const ()> {
    static LIBRARY: OnceLock<Option<Library>> = OnceLock::new();
    // SAFETY: the driver's initialisers are harmless, and it is never unloaded.
    let library = LIBRARY.get_or_init(|| unsafe { Library::new(DRIVER_NAMES[0]) }.ok());
    // SAFETY: every export has an address.
    let found = unsafe { library.as_ref().ok_or(MISSING)?.get::<*const ()>(name) };
    found.map(|address| *address).map_err(|_| MISSING)
}

/// Whether the loaded driver is the simulator, which alone exports NVML's calls too.
pub fn is_simulated() -> bool {
    symbol("nvmlInit_v2").is_ok()
}

/// Calls an export with the given arguments, which must be those of `cuda.h`.
macro_rules! call {
    ($symbol:ident($($argument:expr => $type:ty),*)) => {
        $crate::cuda::symbol(stringify!($symbol)).and_then(|address| {
            type Function = extern "system" fn($($type),*) -> i32;
            // SAFETY: each use spells out the signature, and passes pointers that outlive their use.
            let function = unsafe { std::mem::transmute::<*const (), Function>(address) };
            match function($($argument),*) {
                0 => Ok(()),
                code => Err(code),
            }
        })
    };
}
use call;

/// Collects a result that the driver writes through a pointer.
fn output<T>(call: impl FnOnce(*mut T) -> Result) -> Result<T> {
    let mut value = MaybeUninit::zeroed();
    call(value.as_mut_ptr())?;
    // SAFETY: every result is made of integers, for which zero is valid too.
    Ok(unsafe { value.assume_init() })
}

/// Wraps calls that take only plain values, after a pointer to their result if they have one.
macro_rules! plain_calls {
    ($($name:ident = $symbol:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {
        $(plain_calls!(@one $name $symbol [$($argument: $type),*] $($result)?);)*
    };
    (@one $name:ident $symbol:ident [$($argument:ident: $type:ty),*]) => {
        #[doc = concat!("`", stringify!($symbol), "`.")]
        pub fn $name($($argument: $type),*) -> Result {
            call!($symbol($($argument => $type),*))
        }
    };
    (@one $name:ident $symbol:ident [$($argument:ident: $type:ty),*] $result:ty) => {
        #[doc = concat!("`", stringify!($symbol), "`.")]
        pub fn $name($($argument: $type),*) -> Result<$result> {
            output(|out| call!($symbol(out => *mut $result $(, $argument => $type)*)))
        }
    };
}

plain_calls! {
    init = cuInit(flags: u32);
    driver_version = cuDriverGetVersion() -> i32;
    device_count = cuDeviceGetCount() -> i32;
    device_attribute = cuDeviceGetAttribute(attribute: i32, device: i32) -> i32;

    retain = cuDevicePrimaryCtxRetain(device: i32) -> Context;
    push = cuCtxPushCurrent_v2(context: Context);
    pop = cuCtxPopCurrent_v2() -> Context;
    current = cuCtxGetCurrent() -> Context;
    set_current = cuCtxSetCurrent(context: Context);
    synchronize_context = cuCtxSynchronize();
    record_context = cuCtxRecordEvent(context: Context, event: Event);

    alloc = cuMemAlloc_v2(len: usize) -> u64;
    alloc_async = cuMemAllocAsync(len: usize, stream: Stream) -> u64;
    alloc_managed = cuMemAllocManaged(len: usize, flags: u32) -> u64;
    free = cuMemFree_v2(address: u64);
    fill = cuMemsetD8Async(target: u64, byte: u8, len: usize, stream: Stream);
    fill_words = cuMemsetD32Async(target: u64, word: u32, count: usize, stream: Stream);
    copy_on_device = cuMemcpyDtoDAsync_v2(target: u64, source: u64, len: usize, stream: Stream);

    create_stream = cuStreamCreate(flags: u32) -> Stream;
    destroy_stream = cuStreamDestroy_v2(stream: Stream);
    query_stream = cuStreamQuery(stream: Stream);
    synchronize = cuStreamSynchronize(stream: Stream);
    wait_event = cuStreamWaitEvent(stream: Stream, event: Event, flags: u32);
    begin_capture = cuStreamBeginCapture_v2(stream: Stream, mode: u32);
    destroy_graph = cuGraphDestroy(graph: Graph);

    create_event = cuEventCreate(flags: u32) -> Event;
    destroy_event = cuEventDestroy_v2(event: Event);
    record = cuEventRecord(event: Event, stream: Stream);
    query_event = cuEventQuery(event: Event);
    synchronize_event = cuEventSynchronize(event: Event);

    export = cuIpcGetMemHandle(address: u64) -> IpcHandle;
    close = cuIpcCloseMemHandle(address: u64);
    export_event = cuIpcGetEventHandle(event: Event) -> IpcHandle;
    open_event = cuIpcOpenEventHandle(handle: IpcHandle) -> Event;
}

/// CUDA 10.2 has only the older symbol of the next three calls.
fn or_older(outcome: Result, older: impl FnOnce() -> Result) -> Result {
    match outcome {
        Err(MISSING) => older(),
        outcome => outcome,
    }
}

/// `cuDeviceGetUuid`.
pub fn device_uuid(device: i32) -> Result<[u8; 16]> {
    output(|out| {
        let older = || call!(cuDeviceGetUuid(out => *mut [u8; 16], device => i32));
        or_older(
            call!(cuDeviceGetUuid_v2(out => *mut [u8; 16], device => i32)),
            older,
        )
    })
}

/// `cuDevicePrimaryCtxRelease`.
pub fn release(device: i32) -> Result {
    let older = || call!(cuDevicePrimaryCtxRelease(device => i32));
    or_older(call!(cuDevicePrimaryCtxRelease_v2(device => i32)), older)
}

/// `cuIpcOpenMemHandle`.
pub fn open(handle: IpcHandle, flags: u32) -> Result<u64> {
    output(|out| {
        let older =
            || call!(cuIpcOpenMemHandle(out => *mut u64, handle => IpcHandle, flags => u32));
        or_older(
            call!(cuIpcOpenMemHandle_v2(out => *mut u64, handle => IpcHandle, flags => u32)),
            older,
        )
    })
}

/// Initialises the driver, retains a device's primary context and makes it current.
pub fn start(device: i32) -> Result<Context> {
    init(0)?;
    let context = retain(device)?;
    set_current(context).map(|()| context)
}

/// A new non-blocking stream, like PyTorch's side streams.
pub fn side_stream() -> Result<Stream> {
    create_stream(1)
}

/// Whether a device's primary context exists.
pub fn is_active(device: i32) -> Result<bool> {
    let mut flags = 0;
    let active = output(
        |out| call!(cuDevicePrimaryCtxGetState(device => i32, &raw mut flags => *mut u32, out => *mut i32)),
    );
    Ok(active? != 0)
}

/// Copies device bytes to the host, after the work of `stream`.
pub fn read(source: u64, len: usize, stream: Stream) -> Result<Vec<u8>> {
    let mut bytes = vec![0; len];
    call!(cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr() => *mut u8, source => u64, len => usize, stream => Stream))?;
    synchronize(stream).map(|()| bytes)
}

/// `cuMemcpyHtoD`: on return, the copy may still be pending on the legacy stream.
pub fn write(target: u64, bytes: &[u8]) -> Result {
    call!(cuMemcpyHtoD_v2(target => u64, bytes.as_ptr() => *const u8, bytes.len() => usize))
}

/// `cuMemGetAddressRange`: the base and length of the allocation around an address.
pub fn address_range(address: u64) -> Result<(u64, usize)> {
    let mut len = 0;
    let base = output(
        |out| call!(cuMemGetAddressRange_v2(out => *mut u64, &raw mut len => *mut usize, address => u64)),
    );
    Ok((base?, len))
}

/// `cuPointerGetAttribute`, for the attributes that are one number.
pub fn pointer_attribute(attribute: i32, address: u64) -> Result<u64> {
    output(
        |out| call!(cuPointerGetAttribute(out => *mut [u64; 8], attribute => i32, address => u64)),
    )
    .map(|room| room[0])
}

/// `cuStreamGetCtx`.
pub fn stream_context(stream: Stream) -> Result<Context> {
    output(|out| call!(cuStreamGetCtx(stream => Stream, out => *mut Context)))
}

/// `cuStreamEndCapture`.
pub fn end_capture(stream: Stream) -> Result<Graph> {
    output(|out| call!(cuStreamEndCapture(stream => Stream, out => *mut Graph)))
}

/// `cuThreadExchangeStreamCaptureMode`: 0 global, 1 thread-local, 2 relaxed.
pub fn exchange_capture_mode(mut mode: u32) -> Result<u32> {
    call!(cuThreadExchangeStreamCaptureMode(&raw mut mode => *mut u32)).map(|()| mode)
}

/// `cuGetProcAddress_v2`, which gives null for a name that it does not know.
pub fn find(name: &std::ffi::CStr, version: i32) -> Result<*const ()> {
    let name = name.as_ptr().cast();
    output(
        |out| call!(cuGetProcAddress_v2(name => *const u8, out => *mut *const (), version => i32, 0 => u64, 0 => usize)),
    )
}

/// `cuLaunchHostFunc`. The closure leaks if the driver never runs it.
pub fn launch<F: FnOnce() + Send + 'static>(stream: Stream, function: F) -> Result {
    extern "system" fn run<F: FnOnce()>(data: usize) {
        // SAFETY: this is the box made below, and the driver runs the function at most once.
        let function = unsafe { Box::from_raw(data as *mut F) };
        function();
    }
    let data = Box::into_raw(Box::new(function)) as usize;
    call!(cuLaunchHostFunc(stream => Stream, run::<F> => extern "system" fn(usize), data => usize))
}
