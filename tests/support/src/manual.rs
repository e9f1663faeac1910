//! Finds the code blocks of the manual. `tests/manual/build.rs` includes this file too.

use std::fs;
use std::path::{Path, PathBuf};

/// A fenced block of code.
pub struct Block {
    /// Where it is, as an identifier, such as `c_api_line_36`.
    pub name: String,
    /// The page that has it.
    pub page: PathBuf,
    /// The first word after the opening fence.
    pub language: String,
    /// The other words after the opening fence.
    pub marks: Vec<String>,
    /// The lines between the fences.
    pub code: String,
}

impl Block {
    /// Whether the opening fence has this word after the language.
    pub fn is(&self, mark: &str) -> bool {
        self.marks.iter().any(|it| it == mark)
    }
}

/// Some test takes the blocks of each of these, or they are not code.
const LANGUAGES: [&str; 8] = ["rust", "c", "cpp", "python", "sh", "toml", "json", "text"];

/// The checkout.
pub fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

/// The blocks of the README and of every page in `docs`, in order.
pub fn blocks() -> Vec<Block> {
    let entries = fs::read_dir(root().join("docs")).expect("list docs");
    let mut pages: Vec<_> = entries.map(|it| it.expect("list docs").path()).collect();
    pages.retain(|page| page.extension().is_some_and(|it| it == "md"));
    pages.push(root().join("README.md"));
    pages.sort();
    pages.iter().flat_map(|page| blocks_of(page)).collect()
}

fn blocks_of(page: &Path) -> Vec<Block> {
    let text = fs::read_to_string(page).expect("read a page");
    let stem = page.file_stem().expect("a page has a name");
    let stem = stem.to_string_lossy().to_lowercase().replace('-', "_");
    let (mut lines, mut blocks) = (text.lines().zip(1..), Vec::new());
    while let Some((line, number)) = lines.next() {
        let Some(words) = line.trim_start().strip_prefix("```") else {
            continue;
        };
        let mut words = words.split_whitespace().map(String::from);
        let language = words.next().unwrap_or_default();
        let code = lines.by_ref().map(|(line, _)| line);
        let code = code.take_while(|line| line.trim() != "```");
        assert!(
            LANGUAGES.contains(&&*language),
            "{}:{number}: a block's language must be one of {LANGUAGES:?}, not {language:?}",
            page.display()
        );
        blocks.push(Block {
            name: format!("{stem}_line_{number}"),
            page: page.to_owned(),
            language,
            marks: words.collect(),
            code: code.flat_map(|line| [line, "\n"]).collect(),
        });
    }
    blocks
}
