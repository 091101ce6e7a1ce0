//! What a signature doesn't show: that each public `async fn` returns a future that is `Send`.
//! Nothing here runs. `scripts/check-api` makes sure that none is left out.

use letta_agent::*;

fn any<T>() -> T {
    unreachable!()
}

fn is_send(_: impl Send) {}

/// `_` is any value of the argument's type. A generic argument needs an example.
macro_rules! send {
    (@argument _) => { any() };
    (@argument ($example:expr)) => { $example };
    (@argument $example:expr) => { $example };
    ($($($path:ident)::+($($argument:tt),*);)*) => {
        const _: fn() = || { $(is_send($($path)::+($(send!(@argument $argument)),*));)* };
    };
}

send! {
    Agent::adopt_conversation(_, "", _);
    Agent::approval(_, _);
    Agent::conversation(_, "");
    Agent::conversation_in(_, "", "");
    Agent::conversations(_);
    Agent::erase(_, _);
    Agent::feed(_);
    Agent::find_conversation(_, "");
    Agent::free_effect(_, _);
    Agent::identity_lease(_);
    Agent::peek_conversation(_, "");
    Agent::pending_approvals(_);
    Agent::request(_, _);
    Agent::resolve(_, _, _);
    Agent::search(_, "");
    Conversation::active_turns(_);
    Conversation::archive(_);
    Conversation::cancel(_, "");
    Conversation::compact(_);
    Conversation::feed(_, _);
    Conversation::forget(_);
    Conversation::fork(_, "");
    Conversation::import(_, _);
    Conversation::info(_);
    Conversation::rename(_, _);
    Conversation::replace(_, "", "");
    Conversation::report(_, "");
    Conversation::requests(_, "");
    Conversation::respond(_, _);
    Conversation::rewind(_, "");
    Conversation::rewound_calls(_);
    Conversation::run_until(_, "", _, (|_| async { any() }));
    Conversation::send(_, "");
    Conversation::transcript(_);
    Conversation::turn(_, "");
    Conversation::unarchive(_);
    FileStateStore::open("");
    FileTranscriptStore::open("");
    Gateway::start(_, _, []);
    IdentityLease::release(_);
    Image::from_file("");
    ImageLoader::file(_, "");
    Inbox::outcome(_, _);
    Inbox::schedule(_, _, _, "");
    Inbox::send(_, "");
    Inbox::send_at(_, _, "");
    Inbox::unschedule(_, _);
    Inbox::withdraw(_, _);
    Memory::changes(_, _);
    Memory::delete(_, _);
    Memory::edit(_, _, _, _);
    Memory::go_back_to(_, _);
    Memory::list(_);
    Memory::read(_, _);
    Memory::read_version(_, _);
    Memory::revert(_, (|_| true));
    Memory::write(_, _, _);
    Memory::write_if(_, _, _, _);
    Outbox::consume(_, (|_| async { any() }));
    Outbox::discard(_, _);
    Outbox::remove(_);
    Outbox::retry(_, _);
    Runtime::act(_, _, (async { any::<Result<()>>() }));
    Runtime::adopt(_, _, _, _);
    Runtime::agents(_, _, _);
    Runtime::approval(_, _);
    Runtime::complete(_, _, _);
    Runtime::delete_agent(_, _, _);
    Runtime::dismiss(_, _);
    Runtime::erase_tenant(_, _);
    Runtime::export(_, _, "");
    Runtime::export_all(_, "");
    Runtime::find_agent(_, _, _);
    Runtime::health(_);
    Runtime::import(_, "");
    Runtime::is_guarded(_, _);
    Runtime::models(_);
    Runtime::open(_, _);
    Runtime::open_existing(_, _, _);
    Runtime::open_for(_, _, "");
    Runtime::open_work(_, _, _);
    Runtime::open_work_of(_, _, _, _);
    Runtime::pending_approvals(_);
    Runtime::release_imported(_, _, _);
    Runtime::request(_, _);
    Runtime::serve(_, _);
    Runtime::shared_audit_trail(_, _, _);
    Runtime::shutdown(_);
    Runtime::spent(_, _);
    Runtime::sync_knowledge(_, _, "");
    Runtime::take_in_agents(_);
    Runtime::unfinished_turns(_);
    RuntimeBuilder::start(_);
    Transcripts::ids(_);
    Transcripts::read(_, _);
    history::History::load(_);
    history::History::load_at_most(_, _);
    history::History::page(_, _, _);
    history::History::tail(_, _);
}

// An `impl Iterator` is `Send` without saying so, too.
send! {
    Message::tool_calls(_);
    Transcript::messages(_);
}

#[cfg(feature = "ai-sdk")]
send! {
    ai_sdk::Access::cancel(_);
    ai_sdk::Access::messages(_);
    ai_sdk::Access::post(_, _);
    ai_sdk::Access::resume(_);
}

#[cfg(feature = "headless")]
send! {
    headless::Headless::create(_, "", _);
    headless::Headless::dismiss(_, _);
    headless::Headless::resume(_, _, _);
    headless::Headless::resume_in(_, _, "", _);
    headless::Headless::sessions(_);
    headless::Headless::shutdown(_);
    headless::Headless::start(_);
    headless::Headless::unfinished_turns(_);
    headless::Session::run_until(_, "", _, (|_| async { any() }));
    headless::Session::send(_, "");
    headless::Session::transcript(_);
    headless::Session::turn(_, "");
}

#[cfg(feature = "mcp")]
send! {
    mcp::McpClient::call(_, _, _);
    mcp::McpClient::close(_);
    mcp::McpClient::list_tools(_);
    mcp::McpServer::connect(_);
    mcp::McpConfig::from_file("");
    mcp::McpServer::from_config_file("");
}

#[cfg(feature = "postgres")]
send! {
    postgres::PostgresStore::connect("");
    postgres::PostgresStore::import(_, "");
    postgres::PostgresStoreBuilder::connect(_);
}

#[cfg(feature = "testing")]
send! {
    testing::Gate::pass(_);
    testing::Gate::reached(_);
    testing::ScriptedModel::start((|_: &_| any()));
    testing::ScriptedModel::with_replies([]);
    testing::TestRuntime::restart(_);
    testing::TestRuntime::start(_);
    testing::TestRuntime::start_with(_, (|builder| builder));
    testing::TestServer::kill(_);
    testing::TestServer::restart(_);
    testing::TestServer::start();
    testing::call_tool(_, _, _);
    testing::check_state_store(_);
    testing::check_transcript_store(_);
    testing::letta_executable();
    testing::local_server();
}
