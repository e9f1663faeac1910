//! Joins the arrays of all files into fields, and refuses what could be meant in two ways.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pinlane::Result;

use super::array::Array;
use super::field::FileField;
use super::inputs::{Input, Naming, stem};
use super::naming::{common_name, pattern, runs};
use crate::error::{ensure, fault};

pub(super) struct OpenFile {
    pub input: Input,
    pub arrays: Vec<Array>,
    /// Whether it is a `.npy` file that is not structured, so that no name is stored in it.
    pub is_nameless: bool,
}

/// The fields, in the order in which the files first name them. All have the same length.
pub(super) fn join(mut files: Vec<OpenFile>) -> Result<Vec<FileField>> {
    check_no_repeats(&files)?;
    check_not_ambiguous(&files)?;
    check_shards_pair_up(&files)?;
    let mut places = HashMap::new();
    for array in files.iter().flat_map(|file| &file.arrays) {
        let next = places.len();
        places.entry(array.name.clone()).or_insert(next);
    }

    files.sort_by(|a, b| a.input.order(&b.input));
    let mut fields: Vec<Option<FileField>> = places.values().map(|_| None).collect();
    for file in files {
        let path: Arc<Path> = file.input.path.into();
        let mut added = Vec::new();
        for array in file.arrays {
            let place = places[&array.name];
            added.push((place, array.samples()));
            match &mut fields[place] {
                Some(field) => field.append(array, Arc::clone(&path))?,
                empty => *empty = Some(FileField::new(array, Arc::clone(&path))),
            }
        }
        // Totals that agree could hide shards whose fields are out of step.
        added.sort_unstable();
        let totals = added.chunk_by(|a, b| a.0 == b.0).filter_map(|parts| {
            let name = fields[parts[0].0].as_ref()?.name();
            Some((
                name,
                path.display().to_string(),
                parts.iter().map(|it| it.1).sum(),
            ))
        });
        check_same_length(totals)?;
    }
    let fields: Vec<_> = fields.into_iter().flatten().collect();
    check_same_length(fields.iter().map(|it| (it.name(), it.origin(), it.len())))?;
    Ok(fields)
}

/// Each item is a field's name, where it lies, and its number of samples.
fn check_same_length<'a>(mut fields: impl Iterator<Item = (&'a str, String, usize)>) -> Result<()> {
    let Some((first, first_origin, first_len)) = fields.next() else {
        return Ok(());
    };
    for (name, origin, len) in fields {
        ensure!(
            len == first_len,
            InvalidData,
            "the fields differ in length: {name:?} in {origin} has {len} samples, but {first:?} in \
             {first_origin} has {first_len}. Pick those that belong together with --fields, or \
             join shards with NAME=PATTERN"
        );
    }
    Ok(())
}

/// A file that is given twice for one field would have its samples loaded twice.
fn check_no_repeats(files: &[OpenFile]) -> Result<()> {
    let mut seen = HashMap::new();
    for OpenFile { input, arrays, .. } in files {
        let Some(Array { name, .. }) = arrays.first() else {
            continue;
        };
        if let Some(other) = seen.insert((fs::canonicalize(&input.path)?, name), &input.path) {
            let (other, path) = (other.display(), input.path.display());
            return Err(fault!(
                InvalidInput,
                "{other} and {path} are the same file, which would add its samples to the field \
                 named {name:?} twice"
            ));
        }
    }
    Ok(())
}

/// In a folder of `x-0 x-1 y-0 y-2` the totals agree, and `x-1` would get the labels of `y-2`.
fn check_shards_pair_up(files: &[OpenFile]) -> Result<()> {
    let mut shards = BTreeMap::<_, Vec<&Path>>::new();
    for OpenFile { input, .. } in files.iter().filter(|file| file.is_nameless) {
        if let Naming::Shard(name) = &input.naming {
            let field = shards.entry((input.path.parent(), name)).or_default();
            field.push(&input.path);
        }
    }
    let fields: Vec<_> = shards.iter().filter(|it| it.1.len() > 1).collect();
    for pair in fields.windows(2) {
        let [((folder, _), ours), ((other_folder, _), theirs)] = [pair[0], pair[1]];
        if folder != other_folder || ours.len() != theirs.len() {
            continue;
        }
        let (our_numbers, their_numbers) = (shard_numbers(ours), shard_numbers(theirs));
        if let Some(at) = (0..ours.len()).find(|&at| our_numbers[at] != their_numbers[at]) {
            return Err(fault!(
                InvalidData,
                "{} would be paired with {}, so a shard seems to be missing. If the two belong \
                 together, give each field as NAME=PATTERN",
                ours[at].display(),
                theirs[at].display()
            ));
        }
    }
    Ok(())
}

/// The numbers that tell files of one [`pattern`] apart, without their leading zeros.
fn shard_numbers(paths: &[&Path]) -> Vec<Vec<String>> {
    let stems: Vec<_> = paths.iter().map(|path| stem(path)).collect();
    let all: Vec<_> = stems.iter().map(|stem| runs(stem)).collect();
    let varies = |&at: &usize| all.iter().any(|runs| runs.get(at) != all[0].get(at));
    let places: Vec<_> = (0..all[0].len()).filter(varies).collect();
    let numbers = |runs: &Vec<&str>| {
        let runs = places.iter().filter_map(|&at| runs.get(at));
        runs.map(|run| run.trim_start_matches('0').into()).collect()
    };
    all.iter().map(numbers).collect()
}

/// `part-0.npy part-1.npy` may be two shards of one field, and `view1.npy view2.npy` two fields.
fn check_not_ambiguous(files: &[OpenFile]) -> Result<()> {
    let is_bare = |file: &&OpenFile| file.is_nameless && matches!(file.input.naming, Naming::Stem);
    let mut seen = HashMap::new();
    for file in files.iter().filter(is_bare) {
        let Some(array) = file.arrays.first() else {
            continue;
        };
        let (second, path) = (&array.name[..], &file.input.path);
        let key = (pattern(second), array.sample_type());
        let &mut (first, first_path) = seen.entry(key).or_insert((second, path));
        if first == second {
            continue;
        }
        let groups = as_shards(files.iter().filter(is_bare)).join(" ");
        let others = match files.iter().all(|file| is_bare(&file)) {
            true => "",
            false => "\nKeep the other files as they are.",
        };
        let more = match files.iter().filter(is_bare).count() {
            2 => "",
            _ => " and so on",
        };
        let (first_path, path) = (first_path.display(), path.display());
        return Err(fault!(
            InvalidInput,
            "{first_path} and {path} differ only in a number, so they may be shards of one field \
             or different fields. Say which:\n  shards:  {groups}\n  fields:  '{first}={first_path}' \
             '{second}={path}'{more}{others}"
        ));
    }
    Ok(())
}

/// The arguments that load all of these `.npy` files, with each numbered series as one field.
fn as_shards<'a>(files: impl Iterator<Item = &'a OpenFile>) -> Vec<String> {
    let mut series = BTreeMap::<_, Vec<_>>::new();
    for file in files {
        let (path, name) = (&file.input.path, stem(&file.input.path));
        let file_name = path.file_name().unwrap_or_default().to_string_lossy();
        let all = path.with_file_name(file_name.replacen(&*name, &pattern(&name), 1));
        series.entry(all).or_default().push((path, name));
    }
    let spell = |(all, files): (PathBuf, Vec<(&PathBuf, _)>)| {
        if let [(path, _)] = files[..] {
            return format!("'{}'", path.display());
        }
        let names: Vec<&str> = files.iter().map(|it| AsRef::as_ref(&it.1)).collect();
        let name = Some(common_name(&names)).filter(|name| !name.is_empty());
        format!("'{}={}'", name.as_deref().unwrap_or("data"), all.display())
    };
    series.into_iter().map(spell).collect()
}
