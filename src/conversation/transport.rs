//! Readies a conversation on the App Server for its next turn.

use std::{path::PathBuf, sync::Arc, time::SystemTime};

use async_trait::async_trait;
use futures::{FutureExt, future::BoxFuture};
use serde_json::Value;
use tokio::sync::mpsc::UnboundedReceiver;

use super::{
    creation, identity, inner::AgentInner, memory::View, model, pictures, replay, restore,
};
use crate::{
    copies::AgentCopy,
    letta::{
        connection::{Attachment, Connection, Route},
        model::check_model,
        protocol::{
            Channel, Guard,
            command::{self, Outbound, Scope},
            detour::Detour,
            frame::{Frame, LastRun},
            mark::{AddedMemory, Directive, GATEWAY_TOOL},
            note::MEMORY_TOOLS,
        },
    },
    store::state::records::{ConversationRecord, Health},
    tool::set::Toolset,
    turn::{ConversationLease, ModelChoice, Transport},
    types::{
        error::{Error, ErrorKind, Result},
        ids::{TurnId, random_id, short_hash},
        limits::Limits,
        operation::SentRequest,
    },
    util::{boxed, slots::Slots},
};

/// Arguments of this size fit in a frame of 4 MiB, even if every character needs an escape there.
const MAX_FRAMED_ARGUMENT_BYTES: usize = 2_000_000;

pub(super) struct AppServer(pub Arc<AgentInner>);

struct Socket {
    connection: Arc<Connection>,
    scope: Scope,
    route: Route,
    model: String,
    /// The way to the gateway, if the model is guarded.
    detour: Option<Detour>,
    /// Whether a call runs only if its model is guarded.
    needs_guard: bool,
    recap: Option<Vec<String>>,
    view: Arc<View>,
    /// The files that are always shown and that Letta doesn't have.
    added_memory: String,
}

#[async_trait]
impl Transport for AppServer {
    fn slots(&self) -> Arc<Slots> {
        Arc::clone(self.0.server().slots())
    }

    async fn prepare(
        &self,
        owner: &ConversationLease,
        tools: &Toolset,
        limits: &Limits,
        choice: &ModelChoice,
        resumed: Option<SystemTime>,
    ) -> Result<Box<dyn Channel>> {
        let (copy, view) = (self.0.copy().await?, View::open(&self.0, owner, resumed).await?);
        match self.prepare_in(&copy, owner, tools, limits, choice, &view).await {
            // Another client may have deleted the agent or the conversation since they were proven.
            Err(error) if error.kind() == ErrorKind::NotFound => {
                self.0.runtime.copies.doubt(&copy);
                copy.connection.forget_proof(&owner.record().await?.proof_key());
                self.prepare_in(&self.0.copy().await?, owner, tools, limits, choice, &view).await
            }
            prepared => prepared,
        }
    }

    async fn refresh(&self, owner: &ConversationLease) -> Result<()> {
        let record = owner.record().await?;
        let copy = match self.0.runtime.copies.refresh(&self.0.reference, false).await? {
            // An update that has failed leaves the copy without proof, and this turn is using it.
            None if self.0.server().is_up() => Some(self.0.copy().await?),
            copy => copy,
        };
        let Some(copy) = copy.filter(|it| it.connection.proof(&record.proof_key()).is_some())
        else {
            return Ok(());
        };
        refresh_prompt(&copy, owner, &record).await?;
        let Some(view) = self.0.runtime.views.get(&owner.address().path()) else { return Ok(()) };
        let model = record
            .model
            .as_ref()
            .or(copy.agent.model.as_ref())
            .unwrap_or(&self.0.definition.0.model);
        let (connection, scope) = (&copy.connection, copy.scope(&record.letta_id));
        let post = |text| async move {
            match connection.detour_for(model) {
                Some(detour) => connection.post_memory(&scope, &detour, text).await,
                None => false,
            }
        };
        view.show(&copy, post).await
    }

    async fn recall(&self, owner: &ConversationLease, input: &str) -> Option<String> {
        self.0.runtime.views.get(&owner.address().path())?.recall(input).await
    }

    async fn keep_context(
        &self,
        owner: &ConversationLease,
        completed: Option<&TurnId>,
    ) -> Result<()> {
        restore::keep(&self.0.runtime, owner, completed).await
    }

    async fn directory(&self, owner: &ConversationLease) -> Result<Option<PathBuf>> {
        let workspace = || self.0.server().home().map(|home| home.workspace().to_owned());
        Ok(owner.record().await?.directory.or_else(workspace))
    }

    async fn has_input(
        &self,
        owner: &ConversationLease,
        turn: &TurnId,
        depth: usize,
        was_answered: bool,
    ) -> Result<bool> {
        let (copy, record) = (self.0.copy().await?, owner.record().await?);
        // The server may have been replaced since the conversation was made ready.
        if !identity::is_own(&self.0.runtime, &copy, &record).await? {
            return Err(Error::new(ErrorKind::Disconnected, "Letta was lost meanwhile"));
        }
        identity::has_input(&copy, &record, turn, depth, was_answered).await
    }

    async fn check_disk(&self) -> Result<()> {
        self.0.server().check_disk().await
    }
}

impl AppServer {
    #[boxed]
    async fn prepare_in(
        &self,
        copy: &AgentCopy,
        owner: &ConversationLease,
        tools: &Toolset,
        limits: &Limits,
        choice: &ModelChoice,
        view: &Arc<View>,
    ) -> Result<Box<dyn Channel>> {
        let (AgentCopy { link, connection, agent, .. }, definition) = (copy, &self.0.definition.0);
        // The agent may have gone on from the server that it was opened on.
        if tools.iter().any(|tool| tool.is_builtin()) {
            link.require_trusted_settings("built-in tools")?;
        }
        // An adopted agent, or one that a later definition has changed, has a model of its own.
        let own = agent.model.as_ref().unwrap_or(&definition.model);
        let other =
            choice.other.clone().or_else(|| choice.own.clone().filter(|first| first != own));
        let (model, choice) = (
            &other.clone().unwrap_or_else(|| own.clone()),
            &ModelChoice { other, own: None, ..*choice },
        );
        if choice.was_unknown {
            connection.list_models(true).await?;
        }
        if choice.fails_fast || choice.other.is_some() {
            check_model(link, model).await?;
        }
        if definition.runs_tools() || !tools.is_empty() {
            link.require_guard(connection, model).await?;
        }
        let mut record = restore::ensure_whole(&self.0.runtime, copy, owner).await?;
        let mut socket = open_socket(copy, &record, model, view)?;
        let health = replay::suppress(&self.0, owner, copy, &mut socket.route, limits).await?;
        if health == Health::Stuck {
            record = creation::continue_in_fork(&self.0, owner, copy).await?;
            socket = open_socket(copy, &record, model, view)?;
        }
        let ticket = socket.ticket();
        model::choose(&self.0, owner, copy, choice.other.as_ref()).await?;
        owner.update_record(|record| record.applied.clone_from(&agent.applied)).await?;
        refresh_prompt(copy, owner, &record).await?;
        let keep = |text| {
            socket.added_memory = text;
            std::future::ready(true)
        };
        view.show(copy, keep).await?;
        if socket.detour.is_none()
            && !socket.added_memory.is_empty()
            && tools.get(MEMORY_TOOLS[0]).is_none()
        {
            let message = "with no gateway and no memory tools, the model can't be shown a library or a \
                           conversation's notes; use `MemoryAccess::ReadOnly`, or a gateway";
            return Err(Error::new(ErrorKind::InvalidConfig, message));
        }
        self.attach(copy, &socket, &record, tools, choice, ticket).await?;
        if let Some(detour) =
            socket.detour.as_ref().filter(|it| it.is_blind() && record.has_pictures)
        {
            let ticket = socket.ticket().unwrap_or_default();
            let handed = pictures::hand_over_earlier(copy, &record, detour, ticket);
            let has_pictures = Box::pin(handed).await?;
            owner.update_record(|record| record.has_pictures = has_pictures).await?;
        }
        socket.recap = restore::recap(&self.0.runtime, copy, &record).await?;
        // Frames that arrived during the preparation don't belong to the turn, so drop them.
        socket.route.discard_waiting();
        if !socket.connection.is_open() {
            return Err(socket.connection.cause());
        }
        Ok(Box::new(socket) as Box<dyn Channel>)
    }

    async fn attach(
        &self,
        copy: &AgentCopy,
        socket: &Socket,
        record: &ConversationRecord,
        tools: &Toolset,
        choice: &ModelChoice,
        ticket: Option<String>,
    ) -> Result<()> {
        let Socket { connection, scope, .. } = socket;
        let current = connection.attachment(scope);
        let known = current.as_ref().and_then(|current| current.directive.as_ref());
        let hidden_window = match known {
            Some(known) => known.hidden_window,
            None => self.hide_window(socket, choice).await?,
        };
        // The gateway goes by the id, so a text that it may have been posted needs a new one.
        let memory = Some(short_hash(&socket.added_memory));
        let is_same = current.as_ref().is_some_and(|current| current.memory == memory);
        let id = known.filter(|_| is_same).map_or_else(random_id, |known| known.memory.id.clone());
        let directive = || Directive {
            hidden_window,
            memory: AddedMemory { id, text: String::new() },
            fails_fast: choice.fails_fast,
            ..self.directive(connection, record, tools, ticket)
        };
        let wanted = Attachment {
            scope: scope.clone(),
            tools: Some(tools.digest().to_owned()),
            directory: record.directory.clone(),
            model: choice.other.clone(),
            directive: socket.detour.as_ref().map(|_| directive()),
            memory,
        };
        if current.as_ref() == Some(&wanted) {
            return Ok(());
        }
        let mut registration = tools.registration();
        match wanted.directive.clone() {
            Some(mut directive) => {
                directive.memory.text.clone_from(&socket.added_memory);
                registration.push(command::directive_tool(&directive));
            }
            // With no gateway, a tool's description is the only part of the prompt that a host can set
            // for one conversation.
            None if socket.added_memory.is_empty() => {}
            None => registration
                .iter_mut()
                .filter(|tool| tool["name"] == MEMORY_TOOLS[0])
                .for_each(|tool| {
                    tool["description"] = format!(
                        "List your memory files, which include these:\n\n{}",
                        socket.added_memory
                    )
                    .into();
                }),
        }
        // Mark the tools as unknown until Letta answers. If this fails or is dropped, the next turn
        // starts the conversation afresh.
        connection.set_attachment(Attachment { tools: None, ..wanted.clone() });
        if current
            .is_some_and(|current| current.tools.is_some() && current.directory == wanted.directory)
        {
            connection.register_tools(scope, &registration).await?;
        } else {
            self.start(copy, socket, record, &registration).await?;
        }
        connection.set_attachment(wanted);
        Ok(())
    }

    /// Gives the conversation a wide window if it needs one, and then returns the real one.
    #[boxed]
    async fn hide_window(&self, socket: &Socket, choice: &ModelChoice) -> Result<Option<u64>> {
        let Socket { connection, scope, model, .. } = socket;
        if !connection.needs_wide_window(model) {
            return Ok(None);
        }
        let (agent, found) = futures::try_join!(
            connection.retrieve_agent(&scope.agent_id),
            connection.retrieve_conversation(&scope.agent_id, &scope.conversation_id),
        )?;
        connection.fit_window(&found, model).await?;
        let own = found.own_window().filter(|_| choice.other.is_some());
        Ok(own.or(agent.context_window().map(|tokens| tokens as u64)))
    }

    fn directive(
        &self,
        connection: &Connection,
        record: &ConversationRecord,
        tools: &Toolset,
        ticket: Option<String>,
    ) -> Directive {
        let mut arguments = self.0.definition.0.limits.arguments;
        if connection.peer.version.drops_large_frames() {
            arguments.bytes = arguments.bytes.min(MAX_FRAMED_ARGUMENT_BYTES);
        }
        Directive {
            ticket: ticket.unwrap_or_else(random_id),
            // This depends on the agent's tools, not on the turn's subset, so that the model is
            // shown the same history in every turn.
            shows_machine: record.directory.is_some()
                || self.0.tools.iter().any(|tool| tool.is_builtin()),
            keeps_requests: self.0.runtime.services.request_retention.is_some()
                && !record.address.is_for_dreams(),
            definitions: tools.definitions(),
            arguments,
            ..self.0.definition.0.settings.directive()
        }
    }

    async fn start(
        &self,
        copy: &AgentCopy,
        socket: &Socket,
        record: &ConversationRecord,
        tools: &[Value],
    ) -> Result<()> {
        if let Some(directory) = &record.directory {
            self.0.admit_directory(directory).await?;
        }
        let workspace = copy.link.home().map(|home| home.workspace());
        let directory = record.directory.as_deref().or(workspace);
        let started = socket.connection.start_conversation(&socket.scope, directory, tools).await;
        started.map_err(|error| match error.kind() {
            ErrorKind::NotFound => restore::lost(record),
            _ => error,
        })?;
        if record.directory.is_some() {
            Box::pin(copy.stop_dreaming(&record.letta_id)).await?;
        }
        Ok(())
    }
}

fn open_socket(
    copy: &AgentCopy,
    record: &ConversationRecord,
    model: &str,
    view: &Arc<View>,
) -> Result<Socket> {
    let (connection, scope) = (Arc::clone(&copy.connection), copy.scope(&record.letta_id));
    Ok(Socket {
        route: connection.route(&scope)?,
        model: model.to_owned(),
        detour: connection.detour_for(model),
        needs_guard: !copy.link.accepts_unguarded(),
        connection,
        scope,
        recap: None,
        view: Arc::clone(view),
        added_memory: String::new(),
    })
}

/// Recompiles the conversation's prompt if the agent's definition or memory has changed. Without that,
/// Letta shows an existing conversation a change of memory only once, and then drops it.
async fn refresh_prompt(
    copy: &AgentCopy,
    owner: &ConversationLease,
    record: &ConversationRecord,
) -> Result<()> {
    let prompt = Some(copy.prompt());
    if record.prompt != prompt {
        copy.connection.recompile_conversation(&copy.scope(&record.letta_id)).await?;
        owner.update_record(|record| record.prompt = prompt).await?;
    }
    Ok(())
}

impl Channel for Socket {
    fn frames(&mut self) -> &mut UnboundedReceiver<Box<Frame>> {
        &mut self.route.frames
    }

    fn want_statuses(&mut self, wanted: bool) {
        self.route.want_statuses(wanted);
    }

    fn is_guarded(&self) -> bool {
        self.detour.is_some()
    }

    fn model(&self) -> Option<String> {
        Some(self.model.clone())
    }

    fn check_guard(&self) -> Option<BoxFuture<'static, Guard>> {
        let (connection, scope) = (Arc::clone(&self.connection), self.scope.clone());
        let check = async move { connection.check_guard(&scope).await };
        self.needs_guard.then(|| check.boxed())
    }

    fn begin_calls(&self) {
        self.view.begin_calls();
    }

    fn ticket(&self) -> Option<String> {
        self.connection.ticket(&self.scope)
    }

    fn take_requests(&self) -> Option<BoxFuture<'static, Vec<SentRequest>>> {
        let directive = self.connection.attachment(&self.scope)?.directive?;
        let detour = self.detour.as_ref().filter(|_| directive.keeps_requests)?;
        Some(self.connection.take_requests(detour, &directive.ticket))
    }

    fn last_run(&self) -> Option<LastRun> {
        self.route.last_run()
    }

    fn take_recap(&mut self) -> Option<Vec<String>> {
        self.recap.take()
    }

    fn send(&self, mut outbound: Outbound) {
        let is_abort = outbound == Outbound::Abort;
        if let Outbound::Input { tools, .. } = &mut outbound {
            tools.extend(self.is_guarded().then(|| GATEWAY_TOOL.to_owned()));
        }
        self.connection.hand_over_pictures(&self.scope, self.detour.as_ref(), &outbound);
        self.connection.send_in_turn(&self.scope, outbound);
        if is_abort {
            self.connection.cancel_requests(&self.scope, self.detour.as_ref());
        }
    }

    fn cause(&self) -> Error {
        self.connection.cause()
    }
}
