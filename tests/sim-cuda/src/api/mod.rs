//! The exports. Each line gives what the call needs, the driver version that brought this
//! signature, the exported name with its arguments, and the function that does the work.

mod context;
mod copy;
mod device;
mod event;
mod host;
mod ipc;
mod memory;
mod nvml;
mod pointers;
mod stream;
mod virtual_memory;

use pointers::{Out, Text};

use crate::code::{self, Result, require};
use crate::model::Handle;
use crate::process::{Call, Needs, enter};
use crate::profile::base_name;

macro_rules! exports {
    ($($needs:ident $since:literal $name:ident($($argument:ident: $type:ty),*) => $handler:expr;)*) => {
        const NAMES: &[&str] = &[$(stringify!($name)),*];
        /// The harness finds this between its NULs in the library's file, to learn what to hide.
        static VERSIONS: &str = concat!("\0,", $(stringify!($name), "@", $since, ",",)* "\0");

        /// Each export's name, first version and address.
        fn table() -> [(&'static str, i32, usize); NAMES.len()] {
            [$((stringify!($name), $since, $name as *const () as usize)),*]
        }

        $(
            #[unsafe(no_mangle)]
            unsafe extern "system" fn $name($($argument: $type),*) -> i32 {
                enter(stringify!($name), Needs::$needs, VERSIONS, |call| $handler(call, $($argument),*))
            }
        )*
    };
}

exports! {
    Nothing 6000 cuGetErrorName(code: i32, out: Out<*const u8>) => error_name;
    Nothing 6000 cuGetErrorString(code: i32, out: Out<*const u8>) => error_name;
    Nothing 11030 cuGetProcAddress(name: Text, out: Out<usize>, version: i32, flags: u64) => find_or_fail;
    Nothing 12000 cuGetProcAddress_v2(name: Text, out: Out<usize>, version: i32, flags: u64, why: Out<u32>) => find;

    Library 2000 cuInit(flags: u32) => device::init;
    Library 2020 cuDriverGetVersion(out: Out<i32>) => device::driver_version;
    Init 2000 cuDeviceGetCount(out: Out<i32>) => device::count;
    Init 2000 cuDeviceGet(out: Out<i32>, ordinal: i32) => device::get;
    Init 2000 cuDeviceGetName(out: Out<u8>, capacity: i32, ordinal: i32) => device::name;
    Init 9020 cuDeviceGetUuid(out: Out<[u8; 16]>, ordinal: i32) => device::gpu_uuid;
    Init 11040 cuDeviceGetUuid_v2(out: Out<[u8; 16]>, ordinal: i32) => device::uuid;
    Init 3020 cuDeviceTotalMem_v2(out: Out<usize>, ordinal: i32) => device::total_memory;
    Init 2000 cuDeviceGetAttribute(out: Out<i32>, attribute: i32, ordinal: i32) => device::attribute;

    Init 7000 cuDevicePrimaryCtxRetain(out: Out<Handle>, ordinal: i32) => context::retain;
    Init 7000 cuDevicePrimaryCtxRelease(ordinal: i32) => context::release;
    Init 11000 cuDevicePrimaryCtxRelease_v2(ordinal: i32) => context::release;
    Init 7000 cuDevicePrimaryCtxGetState(ordinal: i32, flags: Out<u32>, active: Out<i32>) => context::state;
    Init 4000 cuCtxPushCurrent_v2(context: Handle) => context::push;
    Init 4000 cuCtxPopCurrent_v2(out: Out<Handle>) => context::pop;
    Init 4000 cuCtxGetCurrent(out: Out<Handle>) => context::current;
    Init 4000 cuCtxSetCurrent(context: Handle) => context::set_current;
    Init 2000 cuCtxGetDevice(out: Out<i32>) => |call, out| context::device(call, out, 0);
    Init 13000 cuCtxGetDevice_v2(out: Out<i32>, context: Handle) => context::device;
    Init 2000 cuCtxSynchronize() => |call| context::synchronize(call, 0);
    Init 13000 cuCtxSynchronize_v2(context: Handle) => context::synchronize;
    Init 12050 cuCtxRecordEvent(context: Handle, event: Handle) => event::record_context;
    Context 5050 cuCtxGetStreamPriorityRange(least: Out<i32>, greatest: Out<i32>) => stream::priorities;

    Context 6050 cuMemHostRegister_v2(address: usize, len: usize, flags: u32) => host::register;
    Context 4000 cuMemHostUnregister(address: usize) => host::unregister;
    Context 2020 cuMemHostAlloc(out: Out<usize>, len: usize, flags: u32) => host::alloc;
    Context 3020 cuMemAllocHost_v2(out: Out<usize>, len: usize) => |call, out, len| host::alloc(call, out, len, 0);
    Context 2000 cuMemFreeHost(address: usize) => host::free;
    Context 3020 cuMemHostGetDevicePointer_v2(out: Out<usize>, address: usize, flags: u32) => host::device_pointer;

    Context 3020 cuMemAlloc_v2(out: Out<usize>, len: usize) => memory::alloc;
    Context 11020 cuMemAllocAsync(out: Out<usize>, len: usize, stream: Handle) => memory::alloc_from_pool;
    Context 6000 cuMemAllocManaged(out: Out<usize>, len: usize, flags: u32) => memory::alloc_managed;
    Context 3020 cuMemFree_v2(address: usize) => memory::free;
    Context 11020 cuMemFreeAsync(address: usize, stream: Handle) => memory::free_in_stream;
    Context 3020 cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) => memory::info;
    Context 3020 cuMemGetAddressRange_v2(base: Out<usize>, len: Out<usize>, address: usize) => memory::range;
    Init 4000 cuPointerGetAttribute(out: Out<u8>, attribute: i32, address: usize) => memory::attribute;
    Init 7000 cuPointerGetAttributes(count: u32, which: Out<i32>, outs: Out<Out<u8>>, address: usize) => memory::attributes;

    Init 10020 cuMemGetAllocationGranularity(out: Out<usize>, properties: Out<[i32; 4]>, kind: u32) => virtual_memory::granularity;
    Init 10020 cuMemCreate(out: Out<u64>, len: usize, properties: Out<[i32; 4]>, flags: u64) => virtual_memory::create;
    Init 10020 cuMemRelease(memory: u64) => virtual_memory::release;
    Init 10020 cuMemAddressReserve(out: Out<usize>, len: usize, align: usize, hint: usize, flags: u64) => virtual_memory::reserve;
    Init 10020 cuMemAddressFree(address: usize, len: usize) => virtual_memory::free_addresses;
    Init 10020 cuMemMap(address: usize, len: usize, offset: usize, memory: u64, flags: u64) => virtual_memory::map;
    Init 10020 cuMemSetAccess(address: usize, len: usize, grants: Out<[i32; 3]>, count: usize) => virtual_memory::set_access;
    Init 10020 cuMemUnmap(address: usize, len: usize) => virtual_memory::unmap;

    Context 4000 cuMemcpy(target: usize, source: usize, len: usize) => copy::blocking(copy::ANY);
    Context 3020 cuMemcpyHtoD_v2(target: usize, source: usize, len: usize) => copy::blocking(copy::UP);
    Context 3020 cuMemcpyDtoH_v2(target: usize, source: usize, len: usize) => copy::blocking(copy::DOWN);
    Context 3020 cuMemcpyDtoD_v2(target: usize, source: usize, len: usize) => copy::blocking(copy::ACROSS);
    Context 4000 cuMemcpyAsync(target: usize, source: usize, len: usize, stream: Handle) => copy::queued(copy::ANY);
    Context 3020 cuMemcpyHtoDAsync_v2(target: usize, source: usize, len: usize, stream: Handle) => copy::queued(copy::UP);
    Context 3020 cuMemcpyDtoHAsync_v2(target: usize, source: usize, len: usize, stream: Handle) => copy::queued(copy::DOWN);
    Context 3020 cuMemcpyDtoDAsync_v2(target: usize, source: usize, len: usize, stream: Handle) => copy::queued(copy::ACROSS);
    Context 4000 cuMemcpyPeerAsync(target: usize, to: Handle, source: usize, from: Handle, len: usize, stream: Handle) => copy::peer;
    Context 3020 cuMemsetD8_v2(target: usize, value: u8, count: usize) => |call, t, v, n| copy::fill_bytes(call, t, v, n, 0);
    Context 3020 cuMemsetD32_v2(target: usize, value: u32, count: usize) => |call, t, v, n| copy::fill_words(call, t, v, n, 0);
    Context 3020 cuMemsetD8Async(target: usize, value: u8, count: usize, stream: Handle) => copy::fill_bytes;
    Context 3020 cuMemsetD32Async(target: usize, value: u32, count: usize, stream: Handle) => copy::fill_words;

    Context 2000 cuStreamCreate(out: Out<Handle>, flags: u32) => |call, out, flags| stream::create(call, out, flags, 0);
    Context 5050 cuStreamCreateWithPriority(out: Out<Handle>, flags: u32, priority: i32) => stream::create;
    Context 4000 cuStreamDestroy_v2(stream: Handle) => stream::destroy;
    Init 9020 cuStreamGetCtx(stream: Handle, out: Out<Handle>) => stream::context;
    Init 12050 cuStreamGetCtx_v2(stream: Handle, out: Out<Handle>, green: Out<Handle>) => stream::contexts;
    Context 5050 cuStreamGetFlags(stream: Handle, out: Out<u32>) => stream::flags;
    Context 2000 cuStreamQuery(stream: Handle) => stream::query;
    Context 2000 cuStreamSynchronize(stream: Handle) => stream::synchronize;
    Context 3020 cuStreamWaitEvent(stream: Handle, event: Handle, flags: u32) => event::wait;
    Context 10000 cuLaunchHostFunc(stream: Handle, function: Option<stream::HostFunction>, data: usize) => stream::launch;
    Context 10010 cuStreamBeginCapture_v2(stream: Handle, mode: u32) => stream::begin_capture;
    Context 10000 cuStreamEndCapture(stream: Handle, out: Out<Handle>) => stream::end_capture;
    Context 10000 cuStreamIsCapturing(stream: Handle, out: Out<u32>) => stream::capture_status;
    Context 10010 cuThreadExchangeStreamCaptureMode(mode: Out<u32>) => stream::exchange_capture_mode;
    Init 10000 cuGraphDestroy(graph: Handle) => stream::destroy_graph;

    Context 2000 cuEventCreate(out: Out<Handle>, flags: u32) => event::create;
    Context 4000 cuEventDestroy_v2(event: Handle) => event::destroy;
    Context 2000 cuEventRecord(event: Handle, stream: Handle) => event::record;
    Context 2000 cuEventQuery(event: Handle) => event::query;
    Context 2000 cuEventSynchronize(event: Handle) => event::synchronize;

    Context 4010 cuIpcGetMemHandle(out: Out<ipc::Ticket>, address: usize) => ipc::export_memory;
    Context 4010 cuIpcOpenMemHandle(out: Out<usize>, ticket: ipc::Ticket, flags: u32) => ipc::open_memory;
    Context 11000 cuIpcOpenMemHandle_v2(out: Out<usize>, ticket: ipc::Ticket, flags: u32) => ipc::open_memory;
    Context 4010 cuIpcCloseMemHandle(address: usize) => ipc::close_memory;
    Context 4010 cuIpcGetEventHandle(out: Out<ipc::Ticket>, event: Handle) => ipc::export_event;
    Context 4010 cuIpcOpenEventHandle(out: Out<Handle>, ticket: ipc::Ticket) => ipc::open_event;

    Nothing 0 nvmlInit_v2() => nvml::init;
    Nothing 0 nvmlInitWithFlags(flags: u32) => |call, _| nvml::init(call);
    Nothing 0 nvmlShutdown() => nvml::shut_down;
    Nothing 0 nvmlSystemGetDriverVersion(out: Out<u8>, capacity: u32) => nvml::driver_version;
    Nothing 0 nvmlSystemGetCudaDriverVersion_v2(out: Out<i32>) => nvml::cuda_version;
    Nothing 0 nvmlDeviceGetCount_v2(out: Out<u32>) => nvml::count;
    Nothing 0 nvmlDeviceGetHandleByIndex_v2(index: u32, out: Out<Handle>) => nvml::handle;
    Nothing 0 nvmlDeviceGetUUID(gpu: Handle, out: Out<u8>, capacity: u32) => nvml::uuid;
    Nothing 0 nvmlDeviceGetName(gpu: Handle, out: Out<u8>, capacity: u32) => nvml::name;
    Nothing 0 nvmlDeviceGetMemoryInfo(gpu: Handle, out: Out<[u64; 3]>) => nvml::memory;
    Nothing 0 nvmlDeviceGetCudaComputeCapability(gpu: Handle, major: Out<i32>, minor: Out<i32>) => nvml::capability;
    Nothing 0 nvmlDeviceGetMigMode(gpu: Handle, current: Out<u32>, pending: Out<u32>) => nvml::mig_mode;
    Nothing 0 nvmlDeviceGetComputeMode(gpu: Handle, out: Out<i32>) => nvml::compute_mode;
}

fn error_name(_: &mut Call, code: i32, out: Out<*const u8>) -> Result {
    let name = code::name(code);
    out.set(name.map_or(std::ptr::null(), str::as_ptr))?;
    require(name.is_some(), code::INVALID_VALUE)
}

/// The newest signature of a call that is no newer than `version`, or null.
fn look_up(call: &Call, name: &str, version: i32, flags: u64) -> Result<usize> {
    const PER_THREAD_DEFAULT_STREAM: u64 = 2;
    require(flags != PER_THREAD_DEFAULT_STREAM, code::NOT_SUPPORTED)?;
    require(flags < PER_THREAD_DEFAULT_STREAM, code::INVALID_VALUE)?;
    let fitting = table().into_iter().filter(|&(symbol, since, _)| {
        name.starts_with("cu")
            && base_name(symbol) == name
            && since <= version
            && !call.settings.is_missing(symbol)
    });
    Ok(fitting
        .max_by_key(|&(_, since, _)| since)
        .map_or(0, |(_, _, address)| address))
}

fn find(
    call: &mut Call,
    name: Text,
    out: Out<usize>,
    version: i32,
    flags: u64,
    why: Out<u32>,
) -> Result {
    let address = look_up(call, name.get()?, version, flags)?;
    let is_known = look_up(call, name.get()?, i32::MAX, flags)? != 0;
    // Found; not found; found, but only in a later version.
    why.offer(if address != 0 {
        0
    } else {
        1 + u32::from(is_known)
    });
    out.set(address)
}

fn find_or_fail(call: &mut Call, name: Text, out: Out<usize>, version: i32, flags: u64) -> Result {
    let address = look_up(call, name.get()?, version, flags)?;
    out.set(address)?;
    require(address != 0, code::NOT_FOUND)
}
