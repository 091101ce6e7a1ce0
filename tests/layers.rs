//! Keeps the source's imports from running in a circle.

use std::{fs, path::Path};

/// A module may import only from those before it. `console` uses the public API, as its own suite checks.
const LAYERS: [&str; 24] = [
    "types",
    "util",
    "letta",
    "gateway",
    "store",
    "copies",
    "tool",
    "definition",
    "history",
    "recall",
    "memory",
    "waiting",
    "turn",
    "conversation",
    "agent",
    "erasure",
    "archive",
    "work",
    "runtime",
    "ai_sdk",
    "headless",
    "mcp",
    "postgres",
    "testing",
];

#[test]
fn a_module_imports_only_from_the_layers_below_it() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let (mut upward, mut seen) = (Vec::new(), 0);
    for (level, layer) in LAYERS.iter().enumerate() {
        let mut paths = vec![source.join(layer)];
        while let Some(path) = paths.pop() {
            // Unit tests and the `testing` feature use the crate from outside, as a host does.
            if path.file_stem().is_some_and(|name| name == "tests" || name == "testing") {
                continue;
            }
            if path.is_dir() {
                paths.extend(fs::read_dir(&path).unwrap().map(|entry| entry.unwrap().path()));
                continue;
            }
            for module in imported_modules(&fs::read_to_string(&path).unwrap()) {
                seen += 1;
                if !LAYERS[..=level].contains(&module.as_str()) {
                    upward.push(format!("{} imports {module}", path.display()));
                }
            }
        }
    }
    assert!(seen > 100, "only {seen} imports were found");
    assert!(upward.is_empty(), "{upward:#?}");
}

/// The first segment of each path that starts at the crate's root, outside comments.
fn imported_modules(source: &str) -> Vec<String> {
    let code: String = source.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
    let name = |text: &str| -> String {
        text.trim_start().chars().take_while(|c| c.is_alphanumeric() || *c == '_').collect()
    };
    let mut modules = Vec::new();
    for path in code.split("crate::").skip(1) {
        let mut depth = 0;
        modules.push(name(path));
        for (at, c) in path.char_indices() {
            depth += i32::from(c == '{') - i32::from(c == '}');
            match depth {
                0 => break,
                1 if c == '{' || c == ',' => modules.push(name(&path[at + 1..])),
                _ => {}
            }
        }
    }
    modules.retain(|module| !module.is_empty());
    modules
}
