//! The manual, with one topic a page. It exists in the documentation only.

// The first definition of a link wins, so here links between pages lead to modules and not files.

#[doc = "[deployment page]: crate::guide::deployment"]
#[doc = "[gateway]: crate::guide::gateway"]
#[doc = ""]
#[doc = include_str!("../docs/servers.md")]
pub mod servers {}

#[doc = "[refusals]: crate::guide::refusals"]
#[doc = ""]
#[doc = include_str!("../docs/gateway.md")]
pub mod gateway {}

#[doc = "[gateway]: crate::guide::gateway"]
#[doc = ""]
#[doc = include_str!("../docs/refusals.md")]
pub mod refusals {}

#[doc = include_str!("../docs/turns.md")]
pub mod turns {}

#[doc = "[gateway]: crate::guide::gateway"]
#[doc = ""]
#[doc = include_str!("../docs/tools.md")]
pub mod tools {}

#[cfg(any(not(doctest), feature = "mcp"))]
#[doc = "[tools page]: crate::guide::tools"]
#[doc = ""]
#[doc = include_str!("../docs/mcp.md")]
pub mod mcp {}

#[doc = include_str!("../docs/approvals.md")]
pub mod approvals {}

#[doc = include_str!("../docs/memory.md")]
pub mod memory {}

#[doc = "[transcripts page]: crate::guide::transcripts"]
#[doc = "[healing page]: crate::guide::healing"]
#[doc = "[resuming page]: crate::guide::resuming"]
#[doc = "[effects page]: crate::guide::effects"]
#[doc = ""]
#[doc = include_str!("../docs/recovery.md")]
pub mod recovery {}

#[doc = include_str!("../docs/healing.md")]
pub mod healing {}

#[doc = "[transcripts page]: crate::guide::transcripts"]
#[doc = ""]
#[doc = include_str!("../docs/history.md")]
pub mod history {}

#[doc = "[rewind page]: crate::guide::rewind"]
#[doc = ""]
#[doc = include_str!("../docs/feeds.md")]
pub mod feeds {}

#[doc = include_str!("../docs/rewind.md")]
pub mod rewind {}

#[cfg(any(not(doctest), feature = "ai-sdk"))]
#[doc = "[rewind page]: crate::guide::rewind"]
#[doc = ""]
#[doc = include_str!("../docs/ai-sdk.md")]
pub mod ai_sdk {}

#[doc = include_str!("../docs/transcripts.md")]
pub mod transcripts {}

#[doc = include_str!("../docs/workspaces.md")]
pub mod workspaces {}

#[cfg(any(not(doctest), feature = "headless"))]
#[doc = "[workspaces page]: crate::guide::workspaces"]
#[doc = ""]
#[doc = include_str!("../docs/headless.md")]
pub mod headless {}

#[cfg(any(not(doctest), feature = "postgres"))]
#[doc = "[approvals page]: crate::guide::approvals"]
#[doc = "[servers page]: crate::guide::servers"]
#[doc = ""]
#[doc = include_str!("../docs/deployment.md")]
pub mod deployment {}

#[doc = include_str!("../docs/upgrading.md")]
pub mod upgrading {}

#[cfg(any(not(doctest), feature = "testing"))]
#[doc = "[refusals]: crate::guide::refusals"]
#[doc = ""]
#[doc = include_str!("../docs/testing.md")]
pub mod testing {}

#[doc = "[deployment page]: crate::guide::deployment"]
#[doc = "[gateway page]: crate::guide::gateway"]
#[doc = ""]
#[doc = include_str!("../docs/performance.md")]
pub mod performance {}

#[doc = "[effects page]: crate::guide::effects"]
#[doc = "[inbox page]: crate::guide::inbox"]
#[doc = "[recovery page]: crate::guide::recovery"]
#[doc = "[testing page]: crate::guide::testing"]
#[doc = ""]
#[doc = include_str!("../docs/resuming.md")]
pub mod resuming {}

#[doc = include_str!("../docs/effects.md")]
pub mod effects {}

#[doc = "[outbox page]: crate::guide::outbox"]
#[doc = "[performance page]: crate::guide::performance"]
#[doc = ""]
#[doc = include_str!("../docs/inbox.md")]
pub mod inbox {}

#[doc = include_str!("../docs/outbox.md")]
pub mod outbox {}

#[doc = "[inbox page]: crate::guide::inbox"]
#[doc = ""]
#[doc = include_str!("../docs/schedules.md")]
pub mod schedules {}

#[doc = "[inbox page]: crate::guide::inbox"]
#[doc = ""]
#[doc = include_str!("../docs/long-tools.md")]
pub mod long_tools {}

#[doc = "[long tools page]: crate::guide::long_tools"]
#[doc = ""]
#[doc = include_str!("../docs/subagents.md")]
pub mod subagents {}
