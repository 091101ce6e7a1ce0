//! The tools of the servers in an `mcpServers` file. Each call needs approval.

use std::path::Path;

use futures::future::try_join_all;
use letta_agent::{
    AgentDefinitionBuilder, Permission,
    mcp::{McpConfig, McpServer},
};

/// The servers end with the definition, or with this process.
pub async fn add_tools(
    mut agent: AgentDefinitionBuilder,
    config: &Path,
) -> anyhow::Result<AgentDefinitionBuilder> {
    let McpConfig { servers, skipped, .. } = McpConfig::from_file(config).await?;
    skipped.iter().for_each(|error| eprintln!("A server is left out: {error}"));
    for client in try_join_all(servers.into_iter().map(McpServer::connect)).await? {
        let tools = client.list_tools().await?;
        let names: Vec<_> = tools.iter().map(|tool| client.tool_name(&tool.name)).collect();
        eprintln!("The MCP server {:?} has: {}", client.name(), names.join(", "));
        agent = agent.mcp(client.tools(Permission::Ask));
    }
    Ok(agent)
}
