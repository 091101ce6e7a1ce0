//! The memory tools that the model is given.

use schemars::JsonSchema;
use serde::Deserialize;

use super::{CHANGE_WAIT, Memory};
use crate::{
    definition::tool::Tool,
    letta::protocol::note::MEMORY_TOOLS,
    tool::{
        Permission, ToolContext, ToolError,
        set::{RegisteredTool, Rule},
    },
    types::{
        error::{Error, ErrorKind, Result},
        memory::Author,
        settings::MemoryAccess,
    },
};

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

/// What is added to the instructions.
pub(crate) fn note(access: MemoryAccess) -> &'static str {
    match access {
        MemoryAccess::ReadWrite => {
            "\n\nYou have a lasting memory of Markdown files, shared by all your conversations. \
             Files at its top level are always shown to you; read others with memory_list and \
             memory_read. Keep what is worth remembering with memory_write, memory_edit and \
             memory_delete."
        }
        MemoryAccess::ReadOnly => {
            "\n\nYou have a read-only memory of Markdown files. Files at its top level are always \
             shown to you; read others with memory_list and memory_read."
        }
        MemoryAccess::Off => "",
    }
}

pub(crate) fn tools(memory: &Memory, access: MemoryAccess) -> Result<Vec<RegisteredTool>> {
    let [list, read, write, edit, delete] = MEMORY_TOOLS;
    let mut tools = Vec::new();
    if access != MemoryAccess::Off {
        tools.extend([
            Tool::with_state(list, "List your memory files.", memory.clone(), |memory, (), _| async move {
                memory.list().await.map_err(for_model)
            }),
            Tool::with_state(read, "Read a memory file.", memory.clone(), |memory, args: File, _| async move {
                memory.read(&args.path).await.map_err(for_model)
            }),
        ]);
    }
    if access == MemoryAccess::ReadWrite {
        tools.extend([
            Tool::with_state(
                write,
                "Create or replace a memory file.",
                memory.clone(),
                |memory, args: Write, cx| async move {
                    memory
                        .as_turn(&cx)
                        .write(&args.path, &args.content)
                        .await
                        .map(|()| "Saved.")
                        .map_err(for_model)
                },
            ),
            Tool::with_state(
                edit,
                "Replace text in a memory file.",
                memory.clone(),
                |memory, args: Edit, cx| async move {
                    memory
                        .as_turn(&cx)
                        .edit(&args.path, &args.old_text, &args.new_text)
                        .await
                        .map(|()| "Saved.")
                        .map_err(for_model)
                },
            ),
            Tool::with_state(
                delete,
                "Delete a memory file.",
                memory.clone(),
                |memory, args: File, cx| async move {
                    memory
                        .as_turn(&cx)
                        .delete(&args.path)
                        .await
                        .map(|()| "Deleted.")
                        .map_err(for_model)
                },
            ),
        ]);
    }
    // The wait for other conversations' changes counts, so the host's tool timeout may be too short.
    let expose = |tool: Tool| {
        let tool = tool.idempotent().timeout(CHANGE_WAIT + std::time::Duration::from_secs(60));
        RegisteredTool::host(tool, Rule::Always(Permission::Allow))
    };
    tools.into_iter().map(expose).collect()
}

impl Memory {
    fn as_turn(&self, cx: &ToolContext) -> Self {
        let (conversation, turn) = (cx.conversation_key().to_owned(), cx.turn_key().to_owned());
        Self { author: Author::Turn { conversation, turn }, ..self.clone() }
    }
}

fn for_model(error: Error) -> ToolError {
    match error.kind() {
        ErrorKind::MemoryRefused | ErrorKind::NotFound => ToolError::for_model(error.to_string()),
        _ => error.into(),
    }
}

#[test]
fn the_gateway_can_tell_where_the_instructions_end() {
    for access in [MemoryAccess::ReadWrite, MemoryAccess::ReadOnly] {
        assert!(note(access).contains(crate::letta::protocol::note::MEMORY_IS_SHOWN));
    }
}
