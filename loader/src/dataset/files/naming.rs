//! What fields are called, and which of them are wanted.

use std::collections::BTreeSet;

use pinlane::Result;

use crate::error::ensure;

/// `outer.inner`, or the one of them that is not empty.
pub(super) fn dotted(outer: &str, inner: &str) -> String {
    let dot = if outer.is_empty() || inner.is_empty() {
        ""
    } else {
        "."
    };
    format!("{outer}{dot}{inner}")
}

/// The name of the array `key` in a file of `count` arrays, to which the user gave the name `given`.
pub(super) fn keyed(given: Option<&str>, key: &str, count: usize) -> String {
    match given {
        Some(name) if count == 1 => name.into(),
        _ => dotted(given.unwrap_or_default(), key),
    }
}

/// A name cut into runs of digits and runs of other characters.
pub(super) fn runs(name: &str) -> Vec<&str> {
    let mut at = 0;
    let runs = name.as_bytes();
    let runs = runs.chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    let text = |run: &[u8]| {
        at += run.len();
        &name[at - run.len()..at]
    };
    runs.map(text).collect()
}

/// The name with `*` for each number. Names that differ only in numbers have the same pattern.
pub(super) fn pattern(name: &str) -> String {
    let star = |run| if is_number(run) { "*" } else { run };
    runs(name).into_iter().map(star).collect()
}

/// What names of one [`pattern`] have in common: `image` for `image-0-of-2` and `image-1-of-2`.
pub(super) fn common_name(names: &[&str]) -> String {
    let all: Vec<_> = names.iter().map(|name| runs(name)).collect();
    let varies = |at: usize| all.iter().any(|runs| runs.get(at) != all[0].get(at));
    let is_separator = |c| matches!(c, '-' | '_' | '.' | ' ' | '(' | ')');
    let (mut name, mut at) = (String::new(), 0);
    while let Some(run) = all[0].get(at) {
        if varies(at) {
            name.truncate(name.trim_end_matches(is_separator).len());
            let next = all[0].get(at + 1);
            at += if matches!(next, Some(&("-of-" | "_of_"))) {
                2
            } else {
                0
            };
        } else {
            name += run;
        }
        at += 1;
    }
    name.trim_matches(is_separator).into()
}

fn is_number(run: &str) -> bool {
    run.starts_with(|c: char| c.is_ascii_digit())
}

/// The fields that the user has picked. The others are never unpacked or refused.
pub(super) struct Selection {
    /// Empty to take all.
    wanted: Vec<String>,
    seen: BTreeSet<String>,
}

impl Selection {
    pub fn new(wanted: Vec<String>) -> Self {
        let seen = BTreeSet::new();
        Self { wanted, seen }
    }

    pub fn takes_all(&self) -> bool {
        self.wanted.is_empty()
    }

    /// Whether the field `name` is wanted.
    pub fn takes(&mut self, name: &str) -> bool {
        if !self.seen.contains(name) {
            self.seen.insert(name.into());
        }
        self.takes_all() || self.place(name).is_some()
    }

    /// Whether the array `name` is wanted, or a member that it may have.
    pub fn looks_into(&mut self, name: &str) -> bool {
        self.wanted.iter().any(|it| is_within(it, name)) || self.takes(name)
    }

    /// Where the field `name` stands among those picked. A structure's name picks its members.
    pub fn place(&self, name: &str) -> Option<usize> {
        self.wanted.iter().position(|it| is_within(name, it))
    }

    /// Fails if a name has picked none of `fields`.
    pub fn check<'a>(&self, fields: impl Iterator<Item = &'a str> + Clone) -> Result<()> {
        for name in &self.wanted {
            ensure!(
                fields.clone().any(|field| is_within(field, name)),
                NotFound,
                "there is no field {name:?}; the files have {:?}",
                Vec::from_iter(&self.seen)
            );
        }
        Ok(())
    }
}

/// Whether `name` is `outer` or one of its members.
fn is_within(name: &str, outer: &str) -> bool {
    let rest = name.strip_prefix(outer);
    rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}
