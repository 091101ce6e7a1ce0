//! Follows the tutorial as a reader does: edits the program, builds it and types the commands.

use std::{collections::BTreeMap, fs, path::Path};

use serde_json::Value;
use tokio::process::Command;

use crate::common::example::{build, isolated, output};

const TUTORIAL: &str = include_str!("../../docs/tutorial.md");

/// The reader's `main.rs`.
#[derive(Default)]
struct Program {
    imports: Vec<&'static str>,
    items: BTreeMap<&'static str, &'static str>,
}

impl Program {
    /// Adds the code's items, in place of any that have the same names.
    fn edit(&mut self, code: &'static str) {
        for item in code.trim().split("\n\n").filter(|item| !item.starts_with("//!")) {
            if item.starts_with("use ") {
                self.imports.push(item);
                continue;
            }
            let mut words = item.split([' ', '(', '\n']);
            words.find(|word| matches!(*word, "fn" | "struct"));
            self.items.insert(words.next().unwrap(), item);
        }
    }

    /// Compiles it to `./desk`, with only the crates that the tutorial has the reader add.
    async fn compile(&self, dir: &Path, built: &[Value]) {
        let source: Vec<_> = self.imports.iter().chain(self.items.values()).copied().collect();
        fs::write(dir.join("desk.rs"), source.join("\n")).unwrap();
        let mut rustc = Command::new(std::env::var_os("RUSTC").unwrap_or("rustc".into()));
        rustc.args(["--edition=2024", "-Dwarnings", "--out-dir"]).arg(dir).arg(dir.join("desk.rs"));
        let added = TUTORIAL.lines().filter_map(|line| line.strip_prefix("cargo add "));
        for name in added.flat_map(|line| line.split(' ').take_while(|it| !it.starts_with("--"))) {
            let name = name.replace('-', "_");
            let library = library(built, &name);
            rustc.arg(format!("--extern={name}={library}"));
            rustc.arg("-L").arg(Path::new(library).parent().unwrap());
        }
        let compiled = rustc.output().await.unwrap();
        assert!(compiled.status.success(), "{}", String::from_utf8_lossy(&compiled.stderr));
    }
}

/// The path of a compiled crate. Macros may have a copy of their own, with fewer features.
fn library<'a>(built: &'a [Value], name: &str) -> &'a str {
    let copies = built.iter().filter(|message| message["target"]["name"] == name);
    let copy = copies.max_by_key(|message| message["features"].as_array().map(Vec::len)).unwrap();
    let mut files = copy["filenames"].as_array().unwrap().iter().filter_map(Value::as_str);
    files.find(|file| file.ends_with(".rlib")).unwrap()
}

#[tokio::test]
#[ignore = "slow"]
async fn each_step_of_the_tutorial_prints_what_it_shows_and_the_last_is_the_example() {
    let (built, home) = (build("tutorial").await, tempfile::tempdir().unwrap());
    let (mut program, mut commands) = (Program::default(), 0);
    for block in TUTORIAL.split("```").skip(1).step_by(2) {
        if let Some(code) = block.strip_prefix("rust\n") {
            program.edit(code);
            program.compile(home.path(), &built).await;
        } else if let Some(session) = block.strip_prefix("console") {
            for exchange in session.trim_end().split("\n$ ").skip(1) {
                let (typed, shown) = exchange.split_once('\n').unwrap();
                let mut shell = isolated("/bin/sh", home.path()).await;
                shell.arg("-c").arg(typed.replace("cargo run -q --", "./desk"));
                let ran = output(&mut shell, "").await;
                assert_eq!(
                    String::from_utf8_lossy(&ran.stdout).trim_end(),
                    shown,
                    "{typed}: {ran:?}"
                );
                assert_eq!(ran.status.success(), !typed.contains("CRASH"), "{typed}: {ran:?}");
                commands += 1;
            }
        }
    }
    assert_eq!(commands, TUTORIAL.matches("\n$ ").count());

    let mut example = Program::default();
    example.edit(include_str!("../../examples/tutorial.rs"));
    assert_eq!(example.items, program.items);
}
