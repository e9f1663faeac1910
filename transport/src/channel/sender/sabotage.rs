//! Lets the stress tests play a sender that breaks the protocol.

use super::Sender;
use crate::error::Result;
use std::ptr;

fn bytes_of<T: ?Sized>(part: &T) -> *mut [u8] {
    ptr::slice_from_raw_parts_mut(ptr::from_ref(part).cast_mut().cast(), size_of_val(part))
}

impl Sender {
    /// The manifest of the last batch that was sent.
    pub fn last_manifest(&self) -> &[u8] {
        &self.manifest.bytes
    }

    /// Puts any bytes on the batch ring, as a manifest or as the place of one.
    pub fn post_frame(&mut self, frame: &[u8], is_spill: bool) -> Result<()> {
        self.connection.post(frame, is_spill)
    }

    /// Writes any bytes to the link.
    pub fn write_to_link(&self, bytes: &[u8]) -> Result<()> {
        self.connection.link.send(bytes, &[])
    }

    /// The positions and the words of both rings.
    pub fn ring_parts(&self) -> Vec<*mut [u8]> {
        let page = &self.connection.page;
        [page.batch_ring(), page.return_ring()]
            .iter()
            .flat_map(|ring| {
                [
                    bytes_of(ring.head),
                    bytes_of(ring.tail),
                    bytes_of(ring.words),
                ]
            })
            .collect()
    }

    /// The loan words that are likely to be in use.
    pub fn loan_words(&self) -> *mut [u8] {
        bytes_of(&self.connection.page.loans[..4])
    }

    /// The import marks that are likely to be in use.
    pub fn import_marks(&self) -> *mut [u8] {
        bytes_of(&self.connection.page.imports[..4])
    }

    /// The counts of batches, the sleep flags and the status.
    pub fn flag_parts(&self) -> Vec<*mut [u8]> {
        let page = &self.connection.page;
        vec![
            bytes_of(&page.posted.batches),
            bytes_of(&page.delivered.batches),
            bytes_of(&*page.receiver_asleep),
            bytes_of(&*page.sender_asleep),
            bytes_of(&*page.status),
        ]
    }
}
