//! Writes a doctest for each Rust block of the manual, so that the pages need no hidden lines.

use std::error::Error;
use std::fmt::Write;
use std::path::Path;
use std::{env, fs};

use pulldown_cmark::{CodeBlockKind, Event, Parser, Tag, TagEnd};

const PAGES: [&str; 2] = ["../../../README.md", "../../../docs/**/*.md"];
/// A block behind this comment quotes a file that has a test of its own.
const EXCERPT: &str = "<!-- excerpt of ";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=../../../README.md\ncargo::rerun-if-changed=../../../docs");
    let mut tests = String::new();
    for pattern in PAGES {
        for page in glob::glob(pattern)? {
            let page = page?;
            let name = page.strip_prefix("../../..")?.to_string_lossy().replace(['/', '.', '-'], "_");
            for (line, code) in rust_blocks(&fs::read_to_string(&page)?) {
                writeln!(
                    tests,
                    "#[doc = {:?}] mod {}_line_{line} {{}}",
                    doctest(&code),
                    name.to_lowercase()
                )?;
            }
        }
    }
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("examples.rs"), tests)?)
}

/// Each block's first line and code.
fn rust_blocks(page: &str) -> Vec<(usize, String)> {
    let mut blocks = Vec::new();
    let mut is_excerpt = false;
    let mut events = Parser::new(page).into_offset_iter();
    while let Some((event, bytes)) = events.next() {
        match event {
            Event::Html(html) => is_excerpt = html.starts_with(EXCERPT),
            Event::End(TagEnd::HtmlBlock) => {}
            Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(info))) if &*info == "rust" && !is_excerpt => {
                let code = events.by_ref().map_while(|(event, _)| match event {
                    Event::Text(text) => Some(text.into_string()),
                    _ => None,
                });
                blocks.push((page[..bytes.start].lines().count() + 1, code.collect()));
            }
            _ => is_excerpt = false,
        }
    }
    blocks
}

/// A function that the block never calls would be compiled and not run, so it is an error.
fn doctest(code: &str) -> String {
    format!("```\n#[deny(dead_code)]\ndevheap_manual::run(|| {{\n{code}Ok(())\n}});\n```")
}
