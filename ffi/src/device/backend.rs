//! A pinning back end made of callbacks.

use std::ffi::{c_char, c_void};
use std::ptr;
use std::sync::Arc;

use pinlane::{Backend, Capabilities, Device, Fence, HostRegion, Result};

use crate::boundary::{
    UserData, call_back, fault, give, guard, need, optional_text, read, release, text, versioned,
};
use crate::status::{pinlane_bool, pinlane_status};

/// An accelerator's way to pin host memory, for a receiver's options.
pub struct pinlane_backend(pub(crate) Arc<dyn Backend>);

/// What a back end is made of. `index` is the number in the pin device's name. Calls come from any
/// thread, may overlap, and never come from a forked child. Only `release` may be NULL.
#[repr(C)]
pub struct pinlane_backend_callbacks {
    /// The size of this struct.
    pub size: usize,
    /// The part of a device's name before the colon, such as "npu". It is copied.
    pub name: *const c_char,
    /// Given to every callback.
    pub user_data: *mut c_void,
    /// Says whether the device can pin memory, or fails if it is not there. It may set `*reason` to
    /// text for the route's reason, which is copied just after it returns.
    pub probe: Option<
        unsafe extern "C" fn(
            user_data: *mut c_void,
            index: u32,
            can_register: *mut pinlane_bool,
            reason: *mut *const c_char,
        ) -> pinlane_status,
    >,
    /// Pins an arena, once. After a failure the arena is used unpinned.
    pub register_region: Option<
        unsafe extern "C" fn(
            user_data: *mut c_void,
            index: u32,
            start: *mut c_void,
            len: usize,
        ) -> pinlane_status,
    >,
    /// Unpins an arena, after a fence has passed and before the arena is unmapped.
    pub unregister_region: Option<
        unsafe extern "C" fn(
            user_data: *mut c_void,
            index: u32,
            start: *mut c_void,
            len: usize,
        ) -> pinlane_status,
    >,
    /// Marks all work queued so far that could read pinned memory. `*fence` may be any value.
    pub fence: Option<
        unsafe extern "C" fn(
            user_data: *mut c_void,
            index: u32,
            fence: *mut *mut c_void,
        ) -> pinlane_status,
    >,
    /// Says, without waiting, whether the work before the mark is done.
    pub fence_has_passed: Option<
        unsafe extern "C" fn(fence: *mut c_void, has_passed: *mut pinlane_bool) -> pinlane_status,
    >,
    /// Waits until the work before the mark is done.
    pub fence_wait: Option<unsafe extern "C" fn(fence: *mut c_void) -> pinlane_status>,
    /// Called once for each fence, which may not have passed.
    pub fence_free: Option<unsafe extern "C" fn(fence: *mut c_void)>,
    /// The last call: the back end, its receivers and their tensors are all gone.
    pub release: Option<unsafe extern "C" fn(user_data: *mut c_void)>,
}
versioned!(pinlane_backend_callbacks, release);

type OnRegion = unsafe extern "C" fn(*mut c_void, u32, *mut c_void, usize) -> pinlane_status;

/// The callbacks, known not to be null. The header asks that each be sound to call as it describes.
struct Table {
    name: String,
    probe: unsafe extern "C" fn(*mut c_void, u32, *mut i32, *mut *const c_char) -> pinlane_status,
    register_region: OnRegion,
    unregister_region: OnRegion,
    fence: unsafe extern "C" fn(*mut c_void, u32, *mut *mut c_void) -> pinlane_status,
    fence_has_passed: unsafe extern "C" fn(*mut c_void, *mut i32) -> pinlane_status,
    fence_wait: unsafe extern "C" fn(*mut c_void) -> pinlane_status,
    fence_free: unsafe extern "C" fn(*mut c_void),
    user_data: UserData,
}

struct ForeignBackend(Arc<Table>);

/// The fence comes first, so that it is freed before its back end can be released.
struct ForeignFence(UserData, Arc<Table>);

impl Table {
    fn on_region(&self, name: &str, call: OnRegion, index: u32, region: HostRegion) -> Result<()> {
        let (user_data, start) = (self.user_data.get(), region.as_ptr().cast());
        // SAFETY: see `Table`.
        call_back(name, || unsafe {
            call(user_data, index, start, region.len())
        })
    }
}

impl Backend for ForeignBackend {
    fn name(&self) -> &str {
        &self.0.name
    }

    fn probe(&self, index: u32) -> Result<Capabilities> {
        let (user_data, mut can_register, mut reason) = (self.0.user_data.get(), 0, ptr::null());
        // SAFETY: see `Table`.
        call_back("probe", || unsafe {
            (self.0.probe)(user_data, index, &mut can_register, &mut reason)
        })?;
        // SAFETY: the header asks for a C string that outlives the callback.
        let reason = unsafe { optional_text("reason", reason) }?;
        let reason = reason.unwrap_or("the back end gave no reason");
        Ok(Capabilities::new(can_register != 0, reason))
    }

    fn register(&self, index: u32, region: HostRegion) -> Result<()> {
        let table = &self.0;
        table.on_region("register_region", table.register_region, index, region)
    }

    fn unregister(&self, index: u32, region: HostRegion) -> Result<()> {
        let table = &self.0;
        table.on_region("unregister_region", table.unregister_region, index, region)
    }

    fn fence(&self, index: u32) -> Result<Box<dyn Fence>> {
        let (table, mut fence) = (self.0.clone(), ptr::null_mut());
        // SAFETY: see `Table`.
        call_back("fence", || unsafe {
            (table.fence)(table.user_data.get(), index, &mut fence)
        })?;
        // SAFETY: the fence was just made, and is ours to free.
        let fence = unsafe { UserData::new(fence, Some(table.fence_free)) };
        Ok(Box::new(ForeignFence(fence, table)))
    }
}

impl Fence for ForeignFence {
    fn has_passed(&self) -> Result<bool> {
        let mut has_passed = 0;
        // SAFETY: see `Table`.
        call_back("fence_has_passed", || unsafe {
            (self.1.fence_has_passed)(self.0.get(), &mut has_passed)
        })?;
        Ok(has_passed != 0)
    }

    fn wait(&self) -> Result<()> {
        // SAFETY: see `Table`.
        call_back("fence_wait", || unsafe {
            (self.1.fence_wait)(self.0.get())
        })
    }
}

/// Makes a back end, which a receiver uses if its `pin_device` has that name.
///
/// Ownership: `*backend` is owned. On success it takes `user_data`. Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_backend_new(
    callbacks: *const pinlane_backend_callbacks,
    backend: Option<&mut *mut pinlane_backend>,
) -> pinlane_status {
    guard(|| {
        // SAFETY: the header asks for a struct that has its size.
        let given = unsafe { read("callbacks", callbacks) }?;
        // SAFETY: the header asks for a C string.
        let name = unsafe { text("name", given.name) }?;
        if name.parse::<Device>()?.kind() != name {
            return Err(fault!(
                InvalidInput,
                "a back end's name has no number: {name:?}"
            ));
        }
        let pinlane_backend_callbacks {
            probe,
            register_region,
            unregister_region,
            fence,
            fence_has_passed,
            fence_wait,
            fence_free,
            ..
        } = given;
        need!(backend, probe, register_region, unregister_region);
        need!(fence, fence_has_passed, fence_wait, fence_free);
        let table = Table {
            name: name.into(),
            probe,
            register_region,
            unregister_region,
            fence,
            fence_has_passed,
            fence_wait,
            fence_free,
            // SAFETY: the header says that `release` is called once, from any thread.
            user_data: unsafe { UserData::new(given.user_data, given.release) },
        };
        *backend = give(pinlane_backend(Arc::new(ForeignBackend(table.into()))));
        Ok(())
    })
}

/// Frees a back end's handle. Receivers that use the back end keep it.
///
/// Ownership: takes `backend`, which may be NULL. Threads: exclusive.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_backend_free(backend: Option<Box<pinlane_backend>>) {
    release(backend);
}
