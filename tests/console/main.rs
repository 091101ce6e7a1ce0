//! Drives the console in headless Chromium: `cargo test --features console --test console`.
//!
//! It needs `chromium` and `chromedriver` on `PATH`, and leaves screenshots in `target/tmp`.

#[path = "../common/mod.rs"]
mod common;
/// The console's own source, built here as a host's code would be. So it can use only the public API.
#[allow(dead_code)]
#[path = "../../src/console/mod.rs"]
mod copy;
#[path = "../browser/driver.rs"]
mod driver;
mod guards;
mod on_call;
mod reading;
mod site;

use letta_agent::*;
