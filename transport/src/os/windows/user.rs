//! Who runs a process, and objects that only that user may open.

use super::{Handle, Outcome, check, failure, wide};
use crate::error::Result;
use std::ptr::null_mut;
use std::sync::OnceLock;
use windows_sys::Win32::Foundation::{HANDLE, LocalFree};
use windows_sys::Win32::Security::Authorization::{
    ConvertSidToStringSidW, ConvertStringSecurityDescriptorToSecurityDescriptorW, SDDL_REVISION_1,
};
use windows_sys::Win32::Security::{
    GetTokenInformation, SECURITY_ATTRIBUTES, SECURITY_MAX_SID_SIZE, TOKEN_QUERY, TOKEN_USER,
    TokenUser,
};
use windows_sys::Win32::System::Threading::{GetCurrentProcess, OpenProcessToken};

/// This process's user, as a security identifier such as `S-1-5-21-1-2-3-1001`.
pub(super) fn own_user() -> Result<&'static str> {
    static USER: OnceLock<String> = OnceLock::new();
    if let Some(user) = USER.get() {
        return Ok(user);
    }
    // SAFETY: this pseudo-handle is always valid.
    let user = unsafe { user_at(GetCurrentProcess()) };
    let user = user.map_err(|code| failure("identify this user", code))?;
    Ok(USER.get_or_init(|| user))
}

pub(super) fn user_of(process: &Handle) -> Outcome<String> {
    // SAFETY: the handle is open.
    unsafe { user_at(process.raw()) }
}

/// # Safety
/// `process` must be open.
unsafe fn user_at(process: HANDLE) -> Outcome<String> {
    #[repr(C)]
    struct Answer(TOKEN_USER, [u8; SECURITY_MAX_SID_SIZE as usize]);

    let mut answer = Answer(TOKEN_USER::default(), [0; _]);
    let (mut token, mut len, mut text) = (null_mut(), 0, null_mut());
    // SAFETY: `answer` has room for any identifier. The text ends with a NUL, and is ours to free.
    unsafe {
        check(OpenProcessToken(process, TOKEN_QUERY, &mut token))?;
        let token = Handle::own(token)?;
        let (place, room) = ((&raw mut answer).cast(), size_of::<Answer>() as u32);
        check(GetTokenInformation(
            token.raw(),
            TokenUser,
            place,
            room,
            &mut len,
        ))?;
        check(ConvertSidToStringSidW(answer.0.User.Sid, &mut text))?;
        let letters = (0..).map(|at| *text.add(at)).take_while(|&unit| unit != 0);
        let user = String::from_utf16_lossy(&letters.collect::<Vec<_>>());
        LocalFree(text.cast());
        Ok(user)
    }
}

/// An access list that names this user alone. The default one lets everybody read a pipe.
#[derive(Debug)]
pub(super) struct OwnerOnly(Vec<u32>);

impl OwnerOnly {
    pub(super) fn new() -> Result<Self> {
        let rule = wide(&format!("D:P(A;;GA;;;{})", own_user()?));
        let (mut made, mut len) = (null_mut(), 0);
        // SAFETY: the rule ends with a NUL. The result has `len` bytes and no pointer in them, so it
        // can be copied; it is ours to free.
        unsafe {
            let convert = ConvertStringSecurityDescriptorToSecurityDescriptorW;
            check(convert(rule.as_ptr(), SDDL_REVISION_1, &mut made, &mut len))
                .map_err(|code| failure("make an access list", code))?;
            let bytes = std::slice::from_raw_parts(made.cast::<u8>(), len as usize);
            let descriptor = bytemuck::pod_collect_to_vec(bytes);
            LocalFree(made);
            Ok(Self(descriptor))
        }
    }

    /// These point into `self`.
    pub(super) fn attributes(&self) -> SECURITY_ATTRIBUTES {
        SECURITY_ATTRIBUTES {
            nLength: size_of::<SECURITY_ATTRIBUTES>() as u32,
            lpSecurityDescriptor: self.0.as_ptr().cast_mut().cast(),
            bInheritHandle: 0,
        }
    }
}
