//! A tool as the host describes it.

use std::{fmt, time::Duration};

use futures::FutureExt;
use schemars::JsonSchema;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::runtime_tools::RuntimeTool;
use crate::{
    tool::{
        Callback, ToolContext, ToolError, callback, encode,
        schema::{self, Schema},
        set::{Action, EffectRules, Long, RegisteredTool, Rule, invalid_tool},
    },
    types::{error::Result, limits::check_tool_timeout},
};

/// A function of the host that the model can call.
///
/// The crate starts each call at most once, unless [`reconcile`](Self::reconcile) proves that it
/// had no effect. A model can ask for the same action again, though; [`once_per`](Self::once_per)
/// keeps that from running.
///
/// Each call runs as a task of its own, so it must not block its thread. A string result reaches
/// the model as it is, and any other as JSON.
///
/// ```
/// # use std::time::Duration;
/// # use letta_agent::Tool;
/// let time = Tool::new("time", "The time of day", |(), _cx| async { Ok("12:00") })
///     .timeout(Duration::from_secs(5))
///     .idempotent();
/// ```
///
/// # What happens to a call
///
/// 1. The tool has to be one that the model is shown in this turn.
/// 2. The arguments have to be whole, and fit the schema, the type and the [limits](crate::Limits).
/// 3. The permission, or a person, allows exactly those arguments.
/// 4. The start is journalled, and the tool runs.
/// 5. The result is journalled, and then the model gets it.
///
/// Letta itself refuses a call in which a required top-level field is missing or `null`, even if an
/// alias of it is there. On a server that isn't private, an allow rule in Letta's settings skips
/// its approval step, and a call that needs a person is then refused.
///
/// # The schema that the model is shown
///
/// It is rewritten in a form that OpenAI, Anthropic and Gemini all take. Arguments are checked
/// against the original, and never coerced.
///
/// | The schema has | The model is shown |
/// |---|---|
/// | a union, `allOf` or `$ref` at its root, as an enum does | all their fields, and in the description which go together |
/// | `enum`, `const` or `not` at its root | nothing of it |
/// | an array with no `items` | `"items": {}` |
/// | an older draft's tuple, `exclusiveMinimum: true` or `required: true` | the same in draft 2020-12 |
/// | `$schema`, or a keyword that is `null` | nothing of it |
/// | a string as `const` | an `enum` of one |
/// | a `required` name that isn't among its `properties` | that property too |
#[derive(Clone)]
#[must_use]
pub struct Tool {
    pub(crate) name: String,
    pub(crate) description: String,
    /// A bad schema is reported when the definition is built.
    pub(crate) schema: Result<Schema, String>,
    pub(crate) timeout: Option<Duration>,
    pub(crate) idempotent: bool,
    pub(crate) handler: Callback<String>,
    pub(crate) reconcile: Option<Callback<Option<String>>>,
    pub(crate) once_per: Option<Callback<String>>,
    pub(crate) summary: Option<Callback<String>>,
    pub(crate) long: Option<Long>,
    pub(crate) runtime_tool: Option<RuntimeTool>,
}

impl Tool {
    /// A tool whose schema comes from its argument type: a struct, an enum, or `()` for none. A call
    /// with a field that the type doesn't have is refused.
    ///
    /// That holds at any depth, and the model is told which fields there are. Aliases, flattened
    /// fields and a map's keys count as fields of the type. An enum's unit variant is written
    /// `{"Variant": null}`.
    ///
    /// ```
    /// use letta_agent::{Tool, ToolContext};
    ///
    /// #[derive(serde::Deserialize, schemars::JsonSchema)]
    /// struct Sum {
    ///     /// Doc comments are shown to the model.
    ///     numbers: Vec<f64>,
    /// }
    ///
    /// let sum = Tool::new("sum", "Add numbers", |args: Sum, _cx: ToolContext| async move {
    ///     Ok(args.numbers.iter().sum::<f64>())
    /// });
    /// ```
    pub fn new<A, O, F, Fut>(
        name: impl Into<String>,
        description: impl Into<String>,
        run: F,
    ) -> Self
    where
        A: DeserializeOwned + JsonSchema,
        O: Serialize,
        F: Fn(A, ToolContext) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<O, ToolError>> + Send + 'static,
    {
        Self::of(name.into(), description.into(), Schema::derived::<A>(schema::of_type::<A>()), run)
    }

    /// A tool that gets a clone of `state`, such as a pool or a client, with each call.
    ///
    /// ```
    /// use std::sync::{Arc, atomic::{AtomicU32, Ordering}};
    /// use letta_agent::Tool;
    ///
    /// let tickets = Arc::new(AtomicU32::new(1));
    /// let next = Tool::with_state("next_ticket", "Take a ticket", tickets, |tickets, (), _cx| async move {
    ///     Ok(tickets.fetch_add(1, Ordering::Relaxed))
    /// });
    /// ```
    pub fn with_state<S, A, O, F, Fut>(
        name: impl Into<String>,
        description: impl Into<String>,
        state: S,
        run: F,
    ) -> Self
    where
        S: Clone + Send + Sync + 'static,
        A: DeserializeOwned + JsonSchema,
        O: Serialize,
        F: Fn(S, A, ToolContext) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<O, ToolError>> + Send + 'static,
    {
        Self::new(name, description, move |args, cx| run(state.clone(), args, cx))
    }

    /// A tool with a raw JSON Schema, which must describe an object, and is obeyed as written. Its
    /// argument type can be [`serde_json::Value`].
    ///
    /// ```
    /// # use letta_agent::Tool;
    /// # use serde_json::{Value, json};
    /// let schema = json!({"type": "object", "properties": {"text": {"type": "string"}}});
    /// let echo = Tool::with_schema("echo", "Say it back", schema, |args: Value, _cx| async move {
    ///     Ok(args["text"].clone())
    /// });
    /// ```
    pub fn with_schema<A, O, F, Fut>(
        name: impl Into<String>,
        description: impl Into<String>,
        schema: Value,
        run: F,
    ) -> Self
    where
        A: DeserializeOwned,
        O: Serialize,
        F: Fn(A, ToolContext) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<O, ToolError>> + Send + 'static,
    {
        Self::of(name.into(), description.into(), Schema::new::<A>(schema), run)
    }

    fn of<A, O, F, Fut>(
        name: String,
        description: String,
        schema: Result<Schema, String>,
        run: F,
    ) -> Self
    where
        A: DeserializeOwned,
        O: Serialize,
        F: Fn(A, ToolContext) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<O, ToolError>> + Send + 'static,
    {
        Self {
            name,
            description,
            schema,
            timeout: None,
            idempotent: false,
            reconcile: None,
            once_per: None,
            summary: None,
            long: None,
            runtime_tool: None,
            handler: callback(move |args, cx| run(args, cx).map(|output| encode(&output?))),
        }
    }

    /// Gives this tool a deadline of its own, from 1 ms to 299 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Says that repeating a call does no harm. One whose effect is unknown can then be made again
    /// without approval, and the model may make the same call more than three times in a row.
    ///
    /// Calls are the same if their tool and arguments are, in any order of keys. They are counted
    /// within a turn, across a resumption too. Without this mark, a model that goes on after ten
    /// refusals fails its turn with [`ToolCallLimit`](crate::ErrorKind::ToolCallLimit).
    pub fn idempotent(self) -> Self {
        Self { idempotent: true, ..self }
    }

    /// Lets the crate find out whether a call whose effect is unknown had it, after a crash, a
    /// timeout, a panic or an error that says [`effect_unknown`](ToolError::effect_unknown).
    ///
    /// The check gets the call's arguments and idempotency key, and the tool's timeout.
    ///
    /// | It returns | The call |
    /// |---|---|
    /// | `Ok(Some(output))` | succeeded with that output |
    /// | `Ok(None)` | had no effect. If the check still says so once the call's deadline has passed, the call starts again under the same key. |
    /// | an error | stays [unknown](crate::CallStatus::Unknown) |
    ///
    /// A wrong `None` repeats the effect, so read
    /// [when to trust it](crate::guide::tools#effects-that-happen-once).
    ///
    /// The deadline is the call's start plus its timeout plus a second, since a frozen replica may
    /// still be running it until then. Each attempt at a turn starts a call at most three times,
    /// within 299 s. After a crash, a turn that doesn't resume only records what the check finds.
    ///
    /// ```
    /// # use letta_agent::{Tool, ToolContext};
    /// # #[derive(serde::Deserialize, schemars::JsonSchema)] struct Refund { order: u64 }
    /// # async fn pay(_: u64, _: &str) -> std::io::Result<String> { Ok("paid".into()) }
    /// # async fn find_payment(_: &str) -> std::io::Result<Option<String>> { Ok(None) }
    /// let refund = Tool::new("refund", "Refund an order", |args: Refund, cx| async move {
    ///     Ok(pay(args.order, cx.idempotency_key()).await?)
    /// })
    /// .reconcile(|_: Refund, cx: ToolContext| async move {
    ///     Ok(find_payment(cx.idempotency_key()).await?)
    /// });
    /// ```
    pub fn reconcile<A, O, F, Fut>(self, check: F) -> Self
    where
        A: DeserializeOwned,
        O: Serialize,
        F: Fn(A, ToolContext) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<Option<O>, ToolError>> + Send + 'static,
    {
        let check =
            move |args, cx| check(args, cx).map(|found| found?.as_ref().map(encode).transpose());
        Self { reconcile: Some(callback(check)), ..self }
    }

    /// Names each call's effect by its arguments, so that the effect happens once in the agent,
    /// whichever turn, conversation, tool or replica asks for it.
    ///
    /// A later call with the same name runs nothing and asks nobody. It waits for the first, or
    /// joins it if that is parked, and gets its result. A denial or a clear failure leaves the name
    /// free. Otherwise it is kept until the agent is deleted or you
    /// [free it](crate::Agent::free_effect). See
    /// [the manual](crate::guide::tools#effects-that-happen-once).
    ///
    /// ```
    /// # use letta_agent::Tool;
    /// # #[derive(serde::Deserialize, schemars::JsonSchema)] struct Refund { order: u64 }
    /// let refund = Tool::new("refund", "Refund an order", |_: Refund, _cx| async { Ok("paid") })
    ///     .once_per(|args: Refund| format!("refund:{}", args.order));
    /// ```
    ///
    /// # A second call with the name
    ///
    /// | If the first call | The second, unless its permission denies it |
    /// |---|---|
    /// | succeeded | gets its result, and the model is told that its own arguments weren't used |
    /// | is running, or waits for a person | waits for it |
    /// | is parked | shares its approval, and its conversation gets a follow-up of its own |
    /// | was denied, or failed clearly | takes its place |
    /// | is unknown | has it [reconciled](Self::reconcile), or is unknown too |
    ///
    /// If one step has calls for several names, all but the first wait at most 299 s, and don't
    /// share an approval that is parked meanwhile. The model is then told to ask again.
    ///
    /// Calls with one name have one idempotency key, which comes from the definition, the tenant
    /// and the name. [`ToolCall::key`](crate::ToolCall::key) tells them apart. The name's record
    /// holds the first call's arguments, result and context, and outlives the expiry of keys.
    /// [`forget`](crate::Conversation::forget) leaves only the name.
    pub fn once_per<A, F>(self, name: F) -> Self
    where
        A: DeserializeOwned,
        F: Fn(A) -> String + Send + Sync + 'static,
    {
        let name = move |args, _| std::future::ready(Ok(name(args)));
        Self { once_per: Some(callback(name)), ..self }
    }

    /// Puts a call into a sentence for the person who is asked to approve it. Prompts and
    /// [approvals](crate::Approval::summary) carry it beside the exact arguments.
    ///
    /// It is cleaned by [`sanitize`](crate::sanitize), put on one line and cut at 2,000 characters. If the
    /// function panics, the person sees only the arguments.
    ///
    /// ```
    /// # use letta_agent::Tool;
    /// # #[derive(serde::Deserialize, schemars::JsonSchema)] struct Refund { order: u64, cents: u32 }
    /// let refund = Tool::new("refund", "Refund an order", |_: Refund, _cx| async { Ok("paid") })
    ///     .summary(|args: Refund| format!("Refund {} cents on order {}.", args.cents, args.order));
    /// ```
    pub fn summary<A, F>(self, sentence: F) -> Self
    where
        A: DeserializeOwned,
        F: Fn(A) -> String + Send + Sync + 'static,
    {
        let sentence = move |args, _| std::future::ready(Ok(sentence(args)));
        Self { summary: Some(callback(sentence)), ..self }
    }

    /// Makes this a long tool, which only starts its work and returns a word on that.
    ///
    /// Whoever ends the work, in any process, hands its result to
    /// [`Runtime::complete`](crate::Runtime::complete) under the call's
    /// [completion id](ToolContext::completion_id). A host that [serves](crate::Runtime::serve) the
    /// definition then tells the model in a follow-up turn. If the deadline comes first, that turn
    /// says that the effect is unknown. `None` waits for ever.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use letta_agent::{Tool, ToolContext};
    /// # async fn enqueue_export(_: String) -> std::io::Result<()> { Ok(()) }
    /// let export = Tool::new("export", "Export all orders", |(), cx: ToolContext| async move {
    ///     enqueue_export(cx.completion_id()).await?;
    ///     Ok("started")
    /// })
    /// .completes_later(Duration::from_secs(3_600));
    /// ```
    ///
    /// # Corner cases
    ///
    /// - The follow-up turn has the context, tool subset and caps of the turn that made the call.
    /// - A result counts even if it comes before the tool has returned.
    /// - If the tool itself fails clearly, the model is told at once and nothing is awaited. A call
    ///   that is cancelled or cut off is still awaited, since its work may have started.
    /// - After the deadline, an identical call needs approval.
    /// - With [`once_per`](Self::once_per), a second call gets the tool's own output until the
    ///   follow-up turn begins, and the result from then on.
    /// - A [`reconcile`](Self::reconcile) check should say whether the work was started.
    pub fn completes_later(self, deadline: impl Into<Option<Duration>>) -> Self {
        Self { long: Some(Long { deadline: deadline.into() }), ..self }
    }

    /// The name that the model calls it by.
    pub fn name(&self) -> &str {
        &self.name
    }
}

impl RegisteredTool {
    pub(crate) fn host(tool: Tool, rule: Rule) -> Result<Self> {
        tool.timeout.map(check_tool_timeout).transpose()?;
        let schema = tool.schema.map_err(|why| invalid_tool(&tool.name, &why))?;
        if tool.long.is_some_and(|long| long.deadline == Some(Duration::ZERO)) {
            return Err(invalid_tool(&tool.name, "its deadline is zero; give it a positive value"));
        }
        Ok(Self {
            name: tool.name,
            description: tool.description,
            schema: Some(schema),
            action: Action::Host { handler: tool.handler, timeout: tool.timeout },
            rule,
            idempotent: tool.idempotent,
            effect: EffectRules {
                reconcile: tool.reconcile,
                once_per: tool.once_per,
                summary: tool.summary,
                long: tool.long,
                needs_caller: tool.runtime_tool.is_some(),
                joins_when_run_again: false,
            },
            revision: None,
        })
    }
}

impl fmt::Debug for Tool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tool")
            .field("name", &self.name)
            .field("schema", &self.schema)
            .finish_non_exhaustive()
    }
}
