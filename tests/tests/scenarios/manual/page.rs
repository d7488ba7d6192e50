//! As much Markdown as the manual uses: fenced blocks, code spans, inline links and `#` headings.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use muster_tests::{repository, run};

pub struct Page {
    /// From the root of the repository.
    pub path: PathBuf,
    pub blocks: Vec<Block>,
    /// All that is outside the blocks.
    pub prose: String,
}

pub struct Block {
    pub language: String,
    pub line: usize,
    pub text: String,
}

impl Page {
    /// The README, then everything under `docs/`.
    pub fn all() -> Vec<Self> {
        let paths = run(Command::new("find").args(["README.md", "docs", "-name", "*.md"]).current_dir(repository()));
        paths.ok().lines().map(Self::read).collect()
    }

    pub fn read(path: &str) -> Self {
        Self::parse(path, &fs::read_to_string(repository().join(path)).unwrap())
    }

    pub fn parse(path: &str, text: &str) -> Self {
        let mut page = Self { path: path.into(), blocks: Vec::new(), prose: String::new() };
        let mut open: Option<Block> = None;
        for (index, line) in text.lines().enumerate() {
            match (line.trim().strip_prefix("```"), &mut open) {
                (Some(_), Some(_)) => page.blocks.extend(open.take()),
                (Some(language), None) => {
                    open =
                        Some(Block { language: language.trim().to_lowercase(), line: index + 1, text: String::new() });
                }
                (None, Some(block)) => block.text.extend([line, "\n"]),
                (None, None) => page.prose.extend([line, "\n"]),
            }
        }
        assert!(open.is_none(), "{path} ends within a block");
        page
    }

    pub fn spans(&self) -> impl Iterator<Item = &str> {
        self.prose.split('`').skip(1).step_by(2)
    }

    /// The targets of links and pictures, but for those on the web.
    pub fn links(&self) -> Vec<String> {
        let text: String = self.prose.split('`').step_by(2).collect();
        let targets = text.split("](").skip(1).map(|rest| rest.split(')').next().unwrap());
        targets.filter(|target| !target.contains("://")).map(str::to_owned).collect()
    }

    /// As GitHub makes them from the headings.
    pub fn anchors(&self) -> Vec<String> {
        let mut seen = BTreeMap::<String, usize>::new();
        let headings = self.prose.lines().filter(|line| line.starts_with('#'));
        let anchor = |heading: &str| {
            let mut anchor = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
            anchor.retain(|c| c.is_alphanumeric() || "-_".contains(c));
            match *seen.entry(anchor.clone()).and_modify(|before| *before += 1).or_default() {
                0 => anchor,
                before => format!("{anchor}-{before}"),
            }
        };
        headings.map(anchor).collect()
    }
}
