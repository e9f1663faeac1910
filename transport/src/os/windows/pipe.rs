//! Named pipes that carry whole messages and never block.

use super::user::{OwnerOnly, own_user};
use super::{Bell, Handle, Outcome, check, wide};
use crate::error::Result;
use crate::os::names;
use std::cell::UnsafeCell;
use std::ptr::{null, null_mut};
use std::sync::Arc;
use windows_sys::Win32::Foundation::{
    ERROR_IO_PENDING, ERROR_MORE_DATA, ERROR_OPERATION_ABORTED, GENERIC_READ, GENERIC_WRITE,
};
use windows_sys::Win32::Storage::FileSystem::{
    CreateFileW, FILE_FLAG_FIRST_PIPE_INSTANCE, FILE_FLAG_OVERLAPPED, OPEN_EXISTING,
    PIPE_ACCESS_DUPLEX, ReadFile, SECURITY_ANONYMOUS, SECURITY_SQOS_PRESENT, WriteFile,
};
use windows_sys::Win32::System::IO::{CancelIoEx, GetOverlappedResult, OVERLAPPED};
use windows_sys::Win32::System::Pipes::{
    ConnectNamedPipe, CreateNamedPipeW, GetNamedPipeClientProcessId, GetNamedPipeServerProcessId,
    PIPE_READMODE_MESSAGE, PIPE_REJECT_REMOTE_CLIENTS, PIPE_TYPE_MESSAGE, PIPE_UNLIMITED_INSTANCES,
    PeekNamedPipe, SetNamedPipeHandleState, WaitNamedPipeW,
};

/// What a pipe holds in each direction.
const CAPACITY: u32 = 64 << 10;

/// Which end of a pipe this is. The server is the receiver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum End {
    Server,
    Client,
}

/// The two pipe names of a channel.
#[derive(Debug)]
pub(super) struct Address {
    lanes: Vec<u16>,
    /// Nobody connects to this one. The other cannot show that the channel is bound, since a
    /// sender's open end keeps it in being after the receiver has gone.
    claim: Vec<u16>,
}

impl Address {
    pub(super) fn of(name: &str) -> Result<Self> {
        names::check("channel", name)?;
        let mut path = format!(r"\\.\pipe\pinlane-{}-", own_user()?);
        // Pipe names ignore case, and some characters are special in them.
        for byte in names::shorten(name, 48).bytes() {
            match byte {
                b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_' => path.push(byte.into()),
                _ => path += &format!("%{byte:02x}"),
            }
        }
        Ok(Self {
            lanes: wide(&path),
            claim: wide(&(path + ".bound")),
        })
    }

    /// Takes the name for as long as the result lives.
    pub(super) fn claim(&self, owner: &OwnerOnly) -> Outcome<Pipe> {
        Pipe::create(&self.claim, owner, FILE_FLAG_FIRST_PIPE_INSTANCE, 1)
    }

    pub(super) fn is_claimed(&self) -> bool {
        // SAFETY: the name ends with a NUL.
        unsafe { WaitNamedPipeW(self.claim.as_ptr(), 1) != 0 }
    }

    /// Makes a place for one client.
    pub(super) fn offer(&self, owner: &OwnerOnly) -> Outcome<Pipe> {
        Pipe::create(&self.lanes, owner, 0, PIPE_UNLIMITED_INSTANCES)
    }

    /// Sleeps until a place is on offer, or for a moment.
    pub(super) fn wait_for_offer(&self) {
        // SAFETY: the name ends with a NUL.
        unsafe { WaitNamedPipeW(self.lanes.as_ptr(), 20) };
    }

    pub(super) fn connect(&self) -> Outcome<Pipe> {
        // Anonymous, so that a stranger who has taken the name cannot act as this user.
        let flags = FILE_FLAG_OVERLAPPED | SECURITY_SQOS_PRESENT | SECURITY_ANONYMOUS;
        let (name, access) = (self.lanes.as_ptr(), GENERIC_READ | GENERIC_WRITE);
        // SAFETY: the name ends with a NUL, and the result is a new handle.
        unsafe {
            let raw = CreateFileW(name, access, 0, null(), OPEN_EXISTING, flags, null_mut());
            let pipe = Handle::own(raw)?;
            check(SetNamedPipeHandleState(
                raw,
                &PIPE_READMODE_MESSAGE,
                null(),
                null(),
            ))?;
            Ok(Pipe::over(pipe))
        }
    }
}

/// The record of an operation, which the system writes to while that is under way.
#[derive(Default)]
struct Record(UnsafeCell<OVERLAPPED>);

// SAFETY: only the pipe that owns a record touches it, through `&mut self`.
unsafe impl Send for Record {}
// SAFETY: as above.
unsafe impl Sync for Record {}

impl Record {
    fn ringing(bell: &Bell) -> Self {
        Self(UnsafeCell::new(OVERLAPPED {
            hEvent: bell.handle().raw(),
            ..Default::default()
        }))
    }
}

/// An operation that was left running. It rings its bell when it ends, or when its thread does.
struct Watch {
    /// Not a box, which would claim to be the only way to it.
    record: Arc<Record>,
    bell: Handle,
}

/// One end of a pipe.
pub(super) struct Pipe {
    handle: Handle,
    watch: Option<Watch>,
}

impl Pipe {
    fn over(handle: Handle) -> Self {
        let watch = None;
        Self { handle, watch }
    }

    fn create(name: &[u16], owner: &OwnerOnly, flags: u32, instances: u32) -> Outcome<Self> {
        // SAFETY: what the pointers point at outlives the call, and the result is a new handle.
        let made = unsafe {
            Handle::own(CreateNamedPipeW(
                name.as_ptr(),
                PIPE_ACCESS_DUPLEX | FILE_FLAG_OVERLAPPED | flags,
                PIPE_TYPE_MESSAGE | PIPE_READMODE_MESSAGE | PIPE_REJECT_REMOTE_CLIENTS,
                instances,
                CAPACITY,
                CAPACITY,
                0,
                &owner.attributes(),
            ))
        };
        made.map(Self::over)
    }

    /// The process at the end that is not `own`.
    pub(super) fn peer_pid(&self, own: End) -> Outcome<u32> {
        let mut pid = 0;
        // SAFETY: the handle is open, and `pid` outlives the call.
        check(unsafe {
            match own {
                End::Server => GetNamedPipeClientProcessId(self.handle.raw(), &mut pid),
                End::Client => GetNamedPipeServerProcessId(self.handle.raw(), &mut pid),
            }
        })?;
        Ok(pid)
    }

    /// Clears `bell`, and has it ring when a client connects. True if one has, or if none ever can.
    pub(super) fn watch_for_client(&mut self, bell: &Bell) -> bool {
        // SAFETY: the record stays until the operation has ended.
        self.watch(bell, |pipe, record| unsafe {
            ConnectNamedPipe(pipe.raw(), record)
        })
    }

    /// Clears `bell`, and has it ring when there is a message or the other end has closed.
    pub(super) fn watch_for_message(&mut self, bell: &Bell) {
        // SAFETY: as above. A read of no bytes needs no buffer, and leaves the message in the pipe.
        self.watch(bell, |pipe, record| unsafe {
            ReadFile(pipe.raw(), std::ptr::dangling_mut(), 0, null_mut(), record)
        });
    }

    /// Starts an operation unless one is running, and says whether it ended at once.
    fn watch(&mut self, bell: &Bell, start: impl FnOnce(&Handle, *mut OVERLAPPED) -> i32) -> bool {
        if self.watch.as_ref().is_some_and(|w| !w.bell.is_signalled()) {
            return false;
        }
        self.end_watch();
        bell.clear();
        let record = Arc::new(Record::ringing(bell));
        if check(start(&self.handle, record.0.get())) != Err(ERROR_IO_PENDING) {
            bell.ring();
            return true;
        }
        let bell = bell.handle().clone();
        self.watch = Some(Watch { record, bell });
        false
    }

    pub(super) fn end_watch(&mut self) {
        if let Some(watch) = self.watch.take() {
            let _ = self.settle(&watch.record);
        }
    }

    /// Cancels an operation unless it has ended, and returns the bytes that it moved.
    fn settle(&self, record: &Record) -> Outcome<usize> {
        let (pipe, record, mut moved) = (self.handle.raw(), record.0.get(), 0);
        // SAFETY: the record is of an operation on this pipe, and its event is open.
        let ended = check(unsafe {
            CancelIoEx(pipe, record);
            GetOverlappedResult(pipe, record, &mut moved, 1)
        });
        match ended {
            Ok(()) | Err(ERROR_MORE_DATA) => Ok(moved as usize),
            Err(code) => Err(code),
        }
    }

    /// Runs an operation if it needs no waiting. `done` must be a bell that nothing else uses.
    fn at_once(
        &mut self,
        done: &Bell,
        start: impl FnOnce(&Handle, *mut OVERLAPPED) -> i32,
    ) -> Outcome<usize> {
        let record = Record::ringing(done);
        match check(start(&self.handle, record.0.get())) {
            Ok(()) | Err(ERROR_IO_PENDING | ERROR_MORE_DATA) => match self.settle(&record) {
                Err(ERROR_OPERATION_ABORTED) => Ok(0),
                moved => moved,
            },
            Err(code) => Err(code),
        }
    }

    /// Writes a message whole. False if the pipe has no room for it.
    pub(super) fn write(&mut self, message: &[u8], done: &Bell) -> Outcome<bool> {
        let (start, len) = (message.as_ptr(), message.len() as u32);
        // SAFETY: the operation ends before `at_once` returns.
        let written = self.at_once(done, |pipe, record| unsafe {
            WriteFile(pipe.raw(), start, len, null_mut(), record)
        });
        Ok(written? == message.len())
    }

    /// The next message, which is empty if there is none. It fails once the last has been read.
    pub(super) fn read(&mut self, done: &Bell) -> Outcome<Vec<u8>> {
        let (pipe, none, mut len) = (self.handle.raw(), null_mut(), 0);
        // SAFETY: the handle is open, and `len` outlives the call.
        check(unsafe { PeekNamedPipe(pipe, null_mut(), 0, none, &mut len, none) })?;
        let mut message = vec![0; len.min(CAPACITY) as usize];
        if len > 0 {
            let (start, len) = (message.as_mut_ptr(), message.len() as u32);
            // SAFETY: the operation ends before `at_once` returns.
            let read = self.at_once(done, |pipe, record| unsafe {
                ReadFile(pipe.raw(), start, len, null_mut(), record)
            });
            message.truncate(read?);
        }
        Ok(message)
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        self.end_watch();
    }
}

impl std::fmt::Debug for Pipe {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Pipe").field(&self.handle).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use windows_sys::Win32::Security::{
        ACCESS_ALLOWED_ACE, ACL, DACL_SECURITY_INFORMATION, GetAce, GetKernelObjectSecurity,
        GetLengthSid, GetSecurityDescriptorDacl,
    };

    /// The identifiers in a descriptor's access list.
    fn allowed(descriptor: *mut std::ffi::c_void) -> Vec<Vec<u8>> {
        let (mut present, mut list, mut default) = (0, null_mut::<ACL>(), 0);
        // SAFETY: the descriptor is well formed, and every pointer leads into it.
        unsafe {
            GetSecurityDescriptorDacl(descriptor, &mut present, &mut list, &mut default);
            assert!(present != 0 && !list.is_null(), "everybody is allowed");
            let identifier = |index: u16| {
                let mut entry = null_mut();
                check(GetAce(list, index.into(), &mut entry)).unwrap();
                let start = &raw mut (*entry.cast::<ACCESS_ALLOWED_ACE>()).SidStart;
                let len = GetLengthSid(start.cast()) as usize;
                std::slice::from_raw_parts(start.cast::<u8>(), len).to_vec()
            };
            (0..(*list).AceCount).map(identifier).collect()
        }
    }

    #[test]
    fn a_pipe_admits_one_user_alone() {
        let owner = OwnerOnly::new().unwrap();
        let address = Address::of(&names::fresh().unwrap()).unwrap();
        let pipe = address.offer(&owner).unwrap();
        let (mut descriptor, mut len) = ([0_u32; 256], 0);
        let (raw, place) = (pipe.handle.raw(), descriptor.as_mut_ptr().cast());
        // SAFETY: the buffer has the stated size.
        check(unsafe {
            GetKernelObjectSecurity(raw, DACL_SECURITY_INFORMATION, place, 1024, &mut len)
        })
        .unwrap();
        let expected = allowed(owner.attributes().lpSecurityDescriptor);
        assert_eq!((allowed(place), 1), (expected.clone(), expected.len()));
    }
}
