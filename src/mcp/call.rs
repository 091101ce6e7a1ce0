//! One call of a server's tool, and its result in the crate's terms.
//!
//! What goes wrong before the call is sent is a plain failure. After that the effect is unknown,
//! unless the server says otherwise.

use rmcp::{
    ServiceError,
    model::{CallToolRequestParams, CallToolResponse, ErrorCode, RequestMetaObject},
};
use serde_json::Value;
use tokio::time::sleep;

use super::{
    McpClient,
    connection::{Connection, cause},
    listing,
    output::Output,
};
use crate::{
    tool::{ToolContext, ToolError, run::cut},
    types::error::ErrorKind,
    util::threads::blocking,
};

/// Where in `_meta` a server finds the call's idempotency key.
const KEY_FIELD: &str = "letta-agent/idempotency-key";
/// Far more than a turn keeps. The rest is dropped before it reaches the async runtime's threads.
const MAX_CHARS: usize = 1 << 20;
/// Of a server's error. It leaves room for the word on the call's effect, which comes after it.
const MAX_ERROR_CHARS: usize = 2_000;
/// The errors by which a server turns a request down before it acts. "Invalid params" is not among
/// them, since the TypeScript SDK also gives it for a bad result of a tool that has run.
const REFUSALS: [ErrorCode; 3] =
    [ErrorCode::PARSE_ERROR, ErrorCode::INVALID_REQUEST, ErrorCode::METHOD_NOT_FOUND];
/// Later SDKs report that as the tool's own failure, and only these words tell it from one.
const BAD_RESULT: [&str; 3] = [
    "Output validation error",
    "Invalid structured content for tool",
    "has an output schema but no structured content",
];

/// `revision` is that of the tool which the turn was shown.
pub(super) async fn for_model(
    client: &McpClient,
    tool: &str,
    revision: &str,
    arguments: Value,
    cx: &ToolContext,
) -> Result<String, ToolError> {
    let mut request = request(tool, arguments)?;
    let mut meta = RequestMetaObject::new();
    meta.insert(KEY_FIELD.to_owned(), cx.idempotency_key().into());
    request.meta = Some(meta);
    // A follow-up turn may have begun with an old list, if the server was down or slow just then.
    let approved = cx.was_parked.then_some(revision);
    let output = send(client, request, approved, cx.cancelled()).await?;
    output.images.into_iter().for_each(|image| cx.attach_image(image));
    Ok(cut(output.text, MAX_CHARS))
}

pub(super) async fn for_host(
    client: &McpClient,
    tool: &str,
    arguments: Value,
) -> Result<String, ToolError> {
    let deadline = sleep(client.server().timeout);
    Ok(send(client, request(tool, arguments)?, None, deadline).await?.text)
}

fn request(tool: &str, arguments: Value) -> Result<CallToolRequestParams, ToolError> {
    let Value::Object(arguments) = arguments else {
        return Err("the arguments of an MCP tool must be a JSON object".into());
    };
    Ok(CallToolRequestParams::new(tool.to_owned()).with_arguments(arguments))
}

async fn send(
    client: &McpClient,
    request: CallToolRequestParams,
    approved: Option<&str>,
    stop: impl Future<Output = ()>,
) -> Result<Output, ToolError> {
    let failed = |what: &str| ToolError::from(client.server().error(ErrorKind::Server, what));
    let mut stop = std::pin::pin!(stop);
    let connection = tokio::select! {
        biased;
        () = &mut stop => Err(failed("wasn't ready before the call was stopped")),
        checked = client.check() => checked.map_err(ToolError::from),
    };
    let connection = connection.map_err(|error| {
        error.tell_model("The tool's server can't be reached, so the call did not run.")
    })?;
    let (listing, name) = (client.listing(), &request.name);
    let Some(tool) = listing.tools.get(name.as_ref()) else {
        let told = "The tool no longer exists, so the call did not run.";
        return Err(failed(&format!("has no tool {name:?}")).tell_model(told));
    };
    if approved.is_some_and(|approved| approved != listing::revision(tool)) {
        let told = "The tool has changed since the call was made, so the call did not run.";
        return Err(failed(&format!("has changed its tool {name:?}")).tell_model(told));
    }
    let response = tokio::select! {
        biased;
        () = stop => return Err(failed("didn't answer in time").effect_unknown()),
        // Dropping this tells the server to cancel. `call_tool` would send a call again with input.
        response = connection.peer.call_tool_once(request) => response,
    };
    match response {
        Ok(CallToolResponse::Complete(result)) => {
            let read = blocking(move || Ok(Output::read(result))).await;
            let output = read.map_err(|error| ToolError::from(error).effect_unknown())?;
            if output.is_error {
                let has_run = BAD_RESULT.iter().any(|words| output.text.contains(words));
                let error = ToolError::for_model(cut(output.text, MAX_CHARS));
                return Err(if has_run { error.effect_unknown() } else { error });
            }
            Ok(output)
        }
        Ok(_) => {
            Err(failed("asked for input or began a task, which isn't supported").effect_unknown())
        }
        Err(ServiceError::McpError(error)) if error.code == ErrorCode::INVALID_PARAMS => {
            let data = error.data.map(|data| format!(" ({data})")).unwrap_or_default();
            let error = failed(&format!("answered: {}{data}", error.message));
            // The secrets are out of it by now, so that the cut can't leave half of one.
            let words = cut(error.detail().to_owned(), MAX_ERROR_CHARS);
            Err(ToolError::from(&words)
                .tell_model(format!("The call failed; {words}."))
                .effect_unknown())
        }
        Err(ServiceError::McpError(error)) if REFUSALS.contains(&error.code) => {
            let told = "The tool's server refused the call. Check its arguments.";
            Err(failed(&format!("refused the call ({})", cause(&error))).tell_model(told))
        }
        Err(error) => Err(failed(&explain(&connection, &error).await).effect_unknown()),
    }
}

async fn explain(connection: &Connection, error: &ServiceError) -> String {
    let last_words = match (error, &connection.child) {
        (ServiceError::ResponseTooLarge { max_line_length }, _) => {
            return format!("answered with over {} MiB", max_line_length >> 20);
        }
        (ServiceError::TransportClosed, Some(child)) => child.last_words().await,
        _ => String::new(),
    };
    format!("failed during the call ({}){last_words}", cause(error))
}
