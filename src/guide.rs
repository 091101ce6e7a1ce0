//! The manual. Start with the [tutorial] and the [concepts], and then look up what you need.
//!
//! This module exists in the documentation only.

// The pages link to each other's files. In Markdown the first definition of a link wins, so here
// `links.md` makes them lead to modules instead. It also blanks the screenshot and the chart, since
// rustdoc copies no pictures. `scripts/check-links` checks both forms of each link.
macro_rules! page {
    ($(#[$condition:meta])* $name:ident) => {
        $(#[$condition])*
        // Doctests go without, so that a failure names the page's own file and line.
        #[cfg_attr(not(doctest), doc = include_str!("links.md"), doc = "")]
        #[doc = include_str!(concat!("../docs/", stringify!($name), ".md"))]
        pub mod $name {}
    };
}

// Its blocks are parts of one program, which `tests/examples/tutorial.rs` builds and runs.
page!(
    #[cfg(not(doctest))]
    tutorial
);
page!(concepts);
page!(turns);
page!(
    #[cfg(any(not(doctest), feature = "mcp"))]
    tools
);
page!(approvals);
page!(memory);
page!(conversations);
page!(background);
page!(recovery);
page!(models);
page!(
    #[cfg(any(not(doctest), feature = "headless"))]
    workspaces
);
page!(
    #[cfg(any(not(doctest), feature = "ai-sdk"))]
    web
);
page!(
    #[cfg(any(not(doctest), feature = "postgres"))]
    deployment
);
page!(
    #[cfg(any(not(doctest), feature = "console"))]
    operating
);
page!(storage);
page!(performance);
