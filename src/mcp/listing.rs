//! The tools that a server says it has.

use std::collections::BTreeMap;

use rmcp::{
    Peer, RoleClient, ServiceError,
    model::{
        ClientRequest, ErrorCode, ListToolsRequest, PaginatedRequestParams, ServerResult,
        Tool as Described,
    },
};
use serde_json::{Value, json};

use super::McpServer;
use crate::types::ids::json_hash;

/// Ends a circle of cursors.
const MAX_PAGES: usize = 1_000;

/// It is sorted by name, so that a server's whim of order doesn't cost the provider's cache.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Listing {
    pub tools: BTreeMap<String, Described>,
    /// By name, why the others can't be read.
    pub unreadable: BTreeMap<String, String>,
}

impl Listing {
    /// Reads every page, past rmcp's cache. One malformed tool doesn't spoil its page.
    pub(super) async fn fetch(
        peer: &Peer<RoleClient>,
        server: &McpServer,
    ) -> Result<Self, ServiceError> {
        let (mut listing, mut cursor) = (Self::default(), None);
        for _ in 0..MAX_PAGES {
            let page = PaginatedRequestParams::default().with_cursor(cursor);
            let request = ClientRequest::ListToolsRequest(ListToolsRequest::with_param(page));
            cursor = match peer.send_request(request).await {
                Ok(ServerResult::ListToolsResult(page)) => {
                    page.tools.into_iter().for_each(|tool| listing.add(tool));
                    page.next_cursor
                }
                Ok(ServerResult::CustomResult(page)) => listing.add_raw_page(page.0)?,
                Ok(_) => return Err(ServiceError::UnexpectedResponse),
                // It has only resources or prompts.
                Err(ServiceError::McpError(error)) if error.code == ErrorCode::METHOD_NOT_FOUND => {
                    None
                }
                Err(error) => return Err(error),
            };
            if cursor.as_deref().is_none_or(str::is_empty) {
                listing.tools.retain(|name, _| server.filter.offers(name));
                return Ok(listing);
            }
        }
        Err(ServiceError::ListPaginationExceeded { max_pages: MAX_PAGES })
    }

    fn add(&mut self, tool: Described) {
        self.tools.entry(tool.name.to_string()).or_insert(tool);
    }

    /// Returns the next cursor.
    fn add_raw_page(&mut self, page: Value) -> Result<Option<String>, ServiceError> {
        for tool in page["tools"].as_array().ok_or(ServiceError::UnexpectedResponse)? {
            match serde::Deserialize::deserialize(tool) {
                Ok(tool) => self.add(tool),
                Err(error) => {
                    let name = tool["name"].as_str().unwrap_or_default();
                    self.unreadable.insert(name.to_owned(), error.to_string());
                }
            }
        }
        Ok(page["nextCursor"].as_str().map(str::to_owned))
    }
}

/// A digest of all that a decision on a call may have rested on. It is stored, so it must never
/// change for the same tool, whatever fields rmcp's types gain.
pub(super) fn revision(tool: &Described) -> String {
    let hints = tool.annotations.clone().unwrap_or_default();
    let hints = [
        hints.read_only_hint,
        hints.destructive_hint,
        hints.idempotent_hint,
        hints.open_world_hint,
    ];
    json_hash(json!([tool.name, tool.description, tool.input_schema, hints]))
}
