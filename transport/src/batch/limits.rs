//! The limits on a batch. The sender refuses to pass them, and the receiver checks them again.

/// How many lists, tuples, maps and tagged values may lie inside one another.
pub const MAX_DEPTH: usize = 128;

/// How many axes a tensor may have.
pub const MAX_RANK: usize = 64;

/// The size of a manifest, which holds everything in a batch but the contents of its tensors.
pub const MAX_MANIFEST_BYTES: usize = 1 << 30;

/// How many values a batch may hold, counting containers and the root.
pub const MAX_NODES: usize = 1 << 24;
