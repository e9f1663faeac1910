//! Turns the user's files, folders and `NAME=PATTERN`s into a list of files.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use alphanumeric_sort::compare_path;
use glob::MatchOptions;
use pinlane::Result;

use super::naming::{common_name, pattern};
use crate::error::{ensure, fault};

const EXTENSIONS: [&str; 3] = ["npy", "npz", "safetensors"];
/// A shard that is still compressed must be refused, not passed over.
const COMPRESSIONS: [&str; 4] = ["gz", "zst", "xz", "bz2"];

pub(super) struct Input {
    pub path: PathBuf,
    pub naming: Naming,
}

/// How the array of a `.npy` file gets its name.
pub(super) enum Naming {
    /// After the file's stem.
    Stem,
    /// After what its name has in common with those of its neighbours in a folder.
    Shard(String),
    /// By the user, in the argument with this number.
    Given(String, usize),
}

impl Input {
    pub fn given_name(&self) -> Option<&str> {
        match &self.naming {
            Naming::Given(name, _) => Some(name),
            _ => None,
        }
    }

    pub fn array_name(&self) -> String {
        match &self.naming {
            Naming::Stem => stem(&self.path),
            Naming::Shard(name) | Naming::Given(name, _) => name.clone(),
        }
    }

    /// Shards are in natural order. Where a name is given twice, the arguments' order comes first.
    pub fn order(&self, other: &Self) -> std::cmp::Ordering {
        let argument = |input: &Self| match input.naming {
            Naming::Given(_, argument) => Some(argument),
            _ => None,
        };
        let by_path = || compare_path(&self.path, &other.path);
        argument(self).cmp(&argument(other)).then_with(by_path)
    }
}

/// The files that argument number `number` stands for. A path that exists is never a pattern.
pub(super) fn expand(argument: &Path, number: usize) -> Result<Vec<Input>> {
    let text = argument.to_str().filter(|_| !argument.exists());
    let named = text.and_then(|text| text.split_once('='));
    let is_name = |name: &str| !name.is_empty() && !name.contains(['/', '\\']);
    let named = named.filter(|(name, place)| is_name(name) && !place.is_empty());
    let (name, place) = named.map_or((None, argument), |(name, it)| (Some(name), Path::new(it)));
    let mut inputs = Vec::new();
    for path in matches(place)? {
        match path.is_dir() {
            true => inputs.extend(folder(&path)?),
            false => {
                let naming = Naming::Stem;
                inputs.push(Input { path, naming });
            }
        }
    }
    if let Some(name) = name {
        for input in &mut inputs {
            input.naming = Naming::Given(name.into(), number);
        }
    }
    Ok(inputs)
}

/// Expands wildcards as a shell does, since they may be quoted and Windows leaves them alone.
fn matches(place: &Path) -> Result<Vec<PathBuf>> {
    let is_pattern = |text: &&str| text.contains(['*', '?', '[']) && !place.exists();
    let Some(text) = place.to_str().filter(is_pattern) else {
        return Ok(vec![place.into()]);
    };
    let options = MatchOptions {
        require_literal_leading_dot: true,
        ..MatchOptions::new()
    };
    let paths = glob::glob_with(text, options).map_err(|error| fault!(InvalidInput, "{error}"))?;
    let paths: Result<Vec<_>, _> = paths.collect();
    let mut paths = paths.map_err(|error| fault!(Io, "{error}"))?;
    ensure!(!paths.is_empty(), NotFound, "no file matches this pattern");
    paths.sort_by(|a, b| compare_path(a, b));
    Ok(paths)
}

/// The array files that lie directly in a folder.
fn folder(path: &Path) -> Result<Vec<Input>> {
    let entries = fs::read_dir(path)?.map(|entry| Ok(entry?.path()));
    let mut entries: Vec<_> = entries.collect::<Result<_>>()?;
    entries.retain(|path| !stem(path).starts_with('.'));
    entries.sort_by(|a, b| compare_path(a, b));
    let files: Vec<_> = entries.iter().filter(|it| is_array_file(it)).collect();
    if files.is_empty() {
        let hint = match entries.iter().find(|it| it.is_dir()).or(entries.first()) {
            Some(it) if it.is_dir() => {
                format!("; for its subfolders, give '{}'", path.join("*").display())
            }
            Some(it) => format!(
                "; to learn how to convert a file, give it alone: {}",
                it.display()
            ),
            None => String::new(),
        };
        return Err(fault!(
            NotFound,
            "the folder holds no .npy, .npz or .safetensors file{hint}"
        ));
    }

    let stems: Vec<_> = files.iter().map(|path| stem(path)).collect();
    let mut groups = HashMap::<_, Vec<&str>>::new();
    for stem in &stems {
        groups.entry(pattern(stem)).or_default().push(stem);
    }
    let own_name = stem(&fs::canonicalize(path)?);
    let name = |stems: &[&str]| match common_name(stems) {
        _ if stems.len() == 1 => stems[0].into(),
        name if name.is_empty() => own_name.clone(),
        name => name,
    };
    let names: HashMap<_, _> = groups.iter().map(|(key, it)| (key, name(it))).collect();
    let input = |(path, stem): (&PathBuf, &String)| Input {
        path: path.clone(),
        naming: Naming::Shard(names[&pattern(stem)].clone()),
    };
    Ok(files.into_iter().zip(&stems).map(input).collect())
}

fn is_array_file(path: &Path) -> bool {
    let ends_in = |path: &Path, extensions: &[&str]| {
        let extension = path.extension().unwrap_or_default();
        extensions
            .iter()
            .any(|it| extension.eq_ignore_ascii_case(it))
    };
    let is_compressed =
        ends_in(path, &COMPRESSIONS) && ends_in(&path.with_extension(""), &EXTENSIONS);
    (ends_in(path, &EXTENSIONS) || is_compressed) && !path.is_dir()
}

pub(super) fn stem(path: &Path) -> String {
    let stem = path.file_stem().unwrap_or_default();
    stem.to_string_lossy().into()
}
