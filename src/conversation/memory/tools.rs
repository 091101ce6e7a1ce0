//! The memory tools that the model is given.

use std::{sync::Arc, time::Duration};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::View;
use crate::{
    definition::tool::Tool,
    letta::protocol::note::{MEMORY_IS_LASTING, MEMORY_TOOLS},
    memory::{CHANGE_WAIT, Change},
    tool::{
        Permission, ToolContext, ToolError,
        set::{RegisteredTool, Rule},
    },
    types::{
        error::{ErrorKind, Result},
        ids::{AgentAddress, short_hash},
        settings::MemoryAccess,
    },
    util::sync::Registry,
};

/// The views of a runtime's running turns, by their conversations' paths.
pub(crate) type Views = Arc<Registry<String, View>>;

#[derive(Deserialize, JsonSchema)]
struct File {
    path: String,
}

#[derive(Deserialize, JsonSchema)]
struct Write {
    /// Such as people.md
    path: String,
    content: String,
}

#[derive(Deserialize, JsonSchema)]
struct Edit {
    path: String,
    /// Must occur once
    old_text: String,
    new_text: String,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct Find {
    pub query: String,
    /// YYYY-MM-DD
    pub after: Option<String>,
    pub before: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
struct DreamtWrite {
    /// Such as people.md
    path: String,
    content: String,
    /// The numbers of the turns that it rests on
    turns: Option<Vec<u32>>,
}

#[derive(Deserialize, JsonSchema)]
struct DreamtEdit {
    path: String,
    /// Must occur once
    old_text: String,
    new_text: String,
    /// The numbers of the turns that it rests on
    turns: Option<Vec<u32>>,
}

/// What is added to the instructions. It is a part of stored digests, so it must not change.
pub(crate) fn note(access: MemoryAccess) -> String {
    match access {
        MemoryAccess::ReadWrite => format!(
            "{MEMORY_IS_LASTING}Files at its top level are always shown to you; read others with \
             memory_list and memory_read. Keep what is worth remembering with memory_write, \
             memory_edit and memory_delete."
        ),
        MemoryAccess::ReadOnly => "\n\nYou have a read-only memory of Markdown files. Files at its top level \
                                   are always shown to you; read others with memory_list and memory_read."
            .to_owned(),
        MemoryAccess::Off => String::new(),
    }
}

struct Maker<'a> {
    views: &'a Views,
    agent: &'a AgentAddress,
}

impl Maker<'_> {
    fn tool<A, O, Fut>(
        &self,
        name: &str,
        description: &str,
        run: fn(Arc<View>, A, ToolContext) -> Fut,
    ) -> Result<RegisteredTool>
    where
        A: DeserializeOwned + JsonSchema + Send + 'static,
        O: Serialize,
        Fut: Future<Output = Result<O>> + Send + 'static,
    {
        let state = (Arc::clone(self.views), self.agent.path());
        let tool = Tool::with_state(
            name,
            description,
            state,
            move |(views, agent): (Views, String), args, cx: ToolContext| async move {
                let path = format!("{agent}/{}", short_hash(cx.conversation_key()));
                let view = views.get(&path).ok_or("the turn has lost Letta")?;
                run(view, args, cx).await.map_err(|error| match error.kind() {
                    ErrorKind::MemoryRefused | ErrorKind::NotFound | ErrorKind::InvalidInput => {
                        ToolError::for_model(error.to_string())
                    }
                    _ => error.into(),
                })
            },
        );
        // The wait for other conversations' changes counts, so the host's tool timeout may be too short.
        let tool = tool.idempotent().timeout(CHANGE_WAIT + Duration::from_secs(60));
        RegisteredTool::host(tool, Rule::Always(Permission::Allow))
    }

    fn reading(&self) -> Result<Vec<RegisteredTool>> {
        let [list, read, search, ..] = MEMORY_TOOLS;
        Ok(vec![
            self.tool(
                list,
                "List your memory files.",
                |view, (), _| async move { view.list().await },
            )?,
            self.tool(
                read,
                "Read a memory file, or around a hit.",
                |view, File { path }, _| async move { view.read(&path).await },
            )?,
            self.tool(
                search,
                "Search earlier talk and memory.",
                |view, args: Find, _| async move { view.search(args).await },
            )?,
        ])
    }
}

/// The tools of an agent's turns, and those of its dreams if it `dreams`.
pub(crate) fn tools(
    views: &Views,
    agent: &AgentAddress,
    access: MemoryAccess,
    dreams: bool,
) -> Result<[Vec<RegisteredTool>; 2]> {
    const WRITES: &str = "Create or replace a memory file.";
    const EDITS: &str = "Replace text in a memory file.";
    let (maker, [.., write, edit, delete]) = (Maker { views, agent }, MEMORY_TOOLS);
    let deleting = || {
        maker.tool(delete, "Delete a memory file.", |view, File { path }, cx| async move {
            view.change(&path, Change::Delete, None, &cx).await
        })
    };
    let (mut of_turns, mut of_dreams) = (Vec::new(), Vec::new());
    if access != MemoryAccess::Off {
        of_turns = maker.reading()?;
    }
    if access == MemoryAccess::ReadWrite {
        of_turns.extend([
            maker.tool(write, WRITES, |view, Write { path, content }, cx| async move {
                view.change(&path, Change::Write(content), None, &cx).await
            })?,
            maker.tool(edit, EDITS, |view, Edit { path, old_text, new_text }, cx| async move {
                view.change(&path, Change::Edit { old: old_text, new: new_text }, None, &cx).await
            })?,
            deleting()?,
        ]);
    }
    if dreams {
        of_dreams = maker.reading()?;
        of_dreams.extend([
            maker.tool(
                write,
                WRITES,
                |view, DreamtWrite { path, content, turns }, cx| async move {
                    view.change(&path, Change::Write(content), turns, &cx).await
                },
            )?,
            maker.tool(
                edit,
                EDITS,
                |view, DreamtEdit { path, old_text, new_text, turns }, cx| async move {
                    view.change(&path, Change::Edit { old: old_text, new: new_text }, turns, &cx)
                        .await
                },
            )?,
            deleting()?,
        ]);
    }
    Ok([of_turns, of_dreams])
}

#[test]
fn the_gateway_can_tell_where_the_instructions_end() {
    for access in [MemoryAccess::ReadWrite, MemoryAccess::ReadOnly] {
        assert!(note(access).contains(crate::letta::protocol::note::MEMORY_IS_SHOWN));
    }
}
