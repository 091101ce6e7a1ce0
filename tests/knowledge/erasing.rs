//! Erasing a text, a conversation, an agent and a tenant.

use std::time::Duration;

use letta_agent::{
    CallStatus, Decision, ErrorKind, Input, Permission, Tool, WorkKind,
    testing::{Gate, Reply, ScriptedModel, TestRuntime},
};
use serde_json::json;

use crate::{
    common::{files::files_below, *},
    planting::*,
};

const WORD: &str = "Zoëquokka";

async fn start_shop() -> (ScriptedModel, TestRuntime, Ledger) {
    let model = model().await;
    let runtime = start_with(&model, |it| it).await;
    (model, runtime, Ledger::default())
}

#[tokio::test]
async fn a_text_is_blanked_everywhere_and_nothing_becomes_free() {
    let (model, runtime, ledger) = start_shop().await;
    let agent = runtime.open_for(shop(&ledger), "ann").await.unwrap();
    plant_in_memory(&agent, WORD).await;
    plant_in_conversation(&runtime, &model, &agent, "main", WORD).await;
    let chat = agent.conversation("main").await.unwrap();
    chat.fork("copy").await.unwrap();
    let parked = agent.pending_approvals().await.unwrap().remove(0).id;
    let places = traces(runtime.state_dir(), "quokka").concat();
    for place in
        ["records/contexts", "records/effects", "transcripts", "messages.jsonl", ".git/HEAD"]
    {
        assert!(places.contains(place), "{place} is not in {places}");
    }
    for short in ["", "ab", " a  "] {
        assert_error(&agent.erase(short).await.unwrap_err(), ErrorKind::InvalidInput, "3 to");
    }

    let mut erased = agent.erase("ZOE\u{308}QUOKKA").await.unwrap();
    assert_gone(runtime.state_dir(), "quokka");
    erased.conversations.sort();
    assert_eq!(erased.conversations, ["copy", "main"]);
    assert_eq!((erased.versions, erased.effects), (4, 1));
    assert!(erased.waiting > 2 && erased.unreached.is_empty(), "{erased:?}");
    assert_eq!(erased.withdrawn, [parked.as_str()]);
    assert_eq!(agent.erase(WORD).await.unwrap(), Default::default());
    let decided = agent.resolve(&parked, Decision::approved_by("Dana")).await;
    assert_eq!(decided.unwrap_err().kind(), ErrorKind::NotFound);

    // The key has its outcome, the effect stays done, and the unknown call's tool needs approval.
    let (paid, _) = (ledger.cents(), model.take_requests());
    let first =
        run(&chat, Input::text(format!("I am {WORD}.")).key("first").with_image(pixel())).await;
    assert_eq!((first.text.as_str(), model.requests().len()), ("Hi ███", 0));
    model.push([order("refund", 1, "again"), order("wire", 50, "other")]);
    let later = run(&chat, "Again").await;
    assert_eq!((statuses(&later)[1], later.rebuilt), (CallStatus::Denied, false));
    assert_eq!(ledger.cents(), paid);
    let request = last_request(&model);
    assert!(request.system().contains("Knows ███.") && request.mentions("I am ███."));
    assert!(!request.json().to_string().to_lowercase().contains("quokka"));
    assert!(open_kinds(&runtime).await.contains(&WorkKind::Scheduled));
    runtime.shutdown().await.unwrap();
    assert_gone(runtime.state_dir(), "quokka");
}

#[tokio::test]
async fn an_erasure_waits_for_a_turn_that_goes_on_to_write_the_text() {
    let (model, runtime, ledger) = start_shop().await;
    let agent = runtime.open_for(shop(&ledger), "ann").await.unwrap();
    let (chat, gate) = (agent.conversation("main").await.unwrap(), Gate::new());
    let note = json!({"path": "user.md", "content": WORD});
    model.push([Reply::new().and_wait(&gate).and_call("memory_write", note), Reply::text(WORD)]);
    let turn = chat.send(WORD).await.unwrap();
    within(gate.reached()).await;
    let (erased, ()) = futures::join!(agent.erase(WORD), async {
        let records = runtime.state_dir().join("records/erasing");
        eventually(async || files_below(&records).pop()).await;
        gate.open();
    });
    assert_eq!((turn.text().await.unwrap().as_str(), erased.unwrap().versions), (WORD, 1));
    drop(turn);
    assert_eq!(chat.transcript().await.unwrap().unwrap().turns[0].messages[1].text(), "███");
    runtime.shutdown().await.unwrap();
    assert_gone(runtime.state_dir(), "quokka");
}

#[tokio::test]
#[ignore = "slow"]
async fn a_conversation_an_agent_and_a_tenant_leave_nothing() {
    let (model, runtime, ledger) = start_shop().await;
    let (dir, agent) = (runtime.state_dir(), runtime.open_for(shop(&ledger), "ann").await.unwrap());
    plant_in_conversation(&runtime, &model, &agent, WORD, WORD).await;
    let chat = agent.conversation(WORD).await.unwrap();
    model.push([Reply::call("memory_write", json!({"path": "tea.md", "content": "Oolong"}))]);
    run(&chat, Input::text("Note it").with_image(pixel()).key(WORD)).await;
    assert!(!traces(dir, PIXEL).is_empty());
    chat.forget().await.unwrap();
    assert_gone(dir, "quokka");
    assert_gone(dir, PIXEL);
    assert_eq!(open_kinds(&runtime).await, []);
    let (paid, other) = (ledger.cents(), agent.conversation("other").await.unwrap());
    model.push([order("refund", 1, "again")]);
    run(&other, "Again").await;
    assert!(ledger.cents() == paid && last_request(&model).system().contains("Oolong"));

    // The names of records hold the digest of a tenant's key.
    plant_in_memory(&agent, WORD).await;
    plant_in_conversation(&runtime, &model, &agent, "main", WORD).await;
    let record = files_below(&dir.join("records/agents")).remove(0);
    let digest = record.file_stem().unwrap().to_str().unwrap().strip_prefix("shop").unwrap();
    let helper = define("helper").build().unwrap();
    let lead = define("lead").tool(Tool::agent("ask", "Asks", helper), Permission::Allow);
    let lead = lead.build().unwrap();
    for (tenant, task) in [("ann", WORD), ("bob", "Bob's task")] {
        let agent = runtime.open_for(lead.clone(), tenant).await.unwrap();
        model.push([Reply::call("ask", json!({"task": task}))]);
        let outcome = run(&agent.conversation("main").await.unwrap(), "Ask").await;
        assert_eq!(statuses(&outcome), [CallStatus::Succeeded]);
    }
    let unborn = runtime.inbox("unborn", Some("ann"), "main").unwrap();
    unborn.send(Input::text(WORD).key("waits")).await.unwrap();
    let erased = runtime.erase_tenant("ann").await.unwrap();
    assert_eq!(
        (erased.agents, erased.unreached),
        (["helper", "lead", "shop"].map(Into::into).into(), vec![])
    );
    for text in ["quokka", "Oolong", digest] {
        assert_gone(dir, text);
    }
    assert_eq!(runtime.agents(None, 10).await.unwrap().items.len(), 2);
    assert!(!traces(dir, "Bob's task").is_empty());
    assert_eq!(runtime.erase_tenant("ann").await.unwrap(), Default::default());
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
#[ignore = "slow"]
async fn tasks_go_with_their_caller_at_any_depth_and_after_a_move() {
    let (model, runtime, _) = start_shop().await;
    let leading = |id, helper| {
        define(id).tool(Tool::agent("ask", "Asks", helper), Permission::Allow).build().unwrap()
    };
    let lead = leading("lead", leading("middle", define("clerk").build().unwrap()));
    let agent = runtime.open_for(lead.clone(), "ann").await.unwrap();
    for (key, task) in [("main", WORD), ("other", "Count the wombats")] {
        model.push([(); 2].map(|()| Reply::call("ask", json!({"task": task}))));
        let outcome = run(&agent.conversation(key).await.unwrap(), "Ask").await;
        assert_eq!(statuses(&outcome), [CallStatus::Succeeded]);
    }
    agent.conversation("main").await.unwrap().forget().await.unwrap();
    assert_gone(runtime.state_dir(), "quokka");
    let clerk = runtime.open_for(define("clerk").build().unwrap(), "ann").await.unwrap();
    assert_eq!(clerk.conversations().await.unwrap().len(), 1);

    let archive = tempfile::tempdir().unwrap();
    runtime.export("ann", archive.path().join("ann")).await.unwrap();
    runtime.erase_tenant("ann").await.unwrap();
    runtime.import(archive.path().join("ann")).await.unwrap();
    assert!(!traces(runtime.state_dir(), "wombats").is_empty());
    assert!(runtime.delete_agent("lead", Some("ann")).await.unwrap());
    assert_gone(runtime.state_dir(), "wombats");
    assert!(runtime.find_agent("clerk", Some("ann")).await.unwrap().is_some());
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn tasks_of_the_first_format_go_with_their_caller_and_not_with_its_fork() {
    let (model, mut runtime, _) = start_shop().await;
    let ask = Tool::agent("ask", "Asks", define("clerk").build().unwrap());
    let lead = define("lead").tool(ask, Permission::Allow).build().unwrap();
    let agent = runtime.open_for(lead.clone(), "ann").await.unwrap();
    for (key, task) in [("other", "Count the wombats"), ("main", WORD)] {
        model.push([Reply::call("ask", json!({"task": task}))]);
        run(&agent.conversation(key).await.unwrap(), "Ask").await;
    }
    agent.conversation("main").await.unwrap().fork("copy").await.unwrap();
    runtime.shutdown().await.unwrap();
    // That format had neither.
    std::fs::remove_dir_all(runtime.state_dir().join("records/tasks")).unwrap();
    std::fs::remove_file(runtime.state_dir().join("records/format.jsonl")).unwrap();
    let other = files::files_that_mention(&runtime.state_dir().join("transcripts"), "Count the");
    other.iter().for_each(|file| std::fs::write(file, "Not a transcript\n").unwrap());
    assert_eq!(other.len(), 2, "a caller's and its task's");
    runtime.restart().await.unwrap();

    let agent = runtime.open_for(lead, "ann").await.unwrap();
    let clerk = runtime.open_for(define("clerk").build().unwrap(), "ann").await.unwrap();
    for (key, tasks_left) in [("copy", 2), ("main", 1)] {
        agent.conversation(key).await.unwrap().forget().await.unwrap();
        assert_eq!(clerk.conversations().await.unwrap().len(), tasks_left);
    }
    assert_gone(runtime.state_dir(), "quokka");
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
#[ignore = "slow"]
async fn a_call_whose_arguments_changed_is_neither_run_nor_reconciled() {
    erase_unknown_call(false).await;
    erase_unknown_call(true).await;
}

async fn erase_unknown_call(is_named: bool) {
    let (model, mut runtime, ledger) = start_shop().await;
    let (gate, checks) = (Gate::new(), Ledger::default());
    let act = |(ledger, gate): (Ledger, Gate), _: serde_json::Map<_, _>, cx| async move {
        ledger.enter(1, cx);
        gate.pass().await;
        Ok("done")
    };
    let witness = checks.clone();
    let pay = Tool::with_state("pay", "Pay", (ledger.clone(), gate.clone()), act).reconcile(
        move |_: serde_json::Map<_, _>, cx| {
            witness.enter(1, cx);
            async { Err::<Option<String>, _>("the bank is down".into()) }
        },
    );
    let pay = match is_named {
        true => pay.once_per(|_: serde_json::Map<_, _>| "the payment".to_owned()),
        false => pay,
    };
    let desk = define("desk").tool(pay.timeout(Duration::from_millis(200)), Permission::Allow);
    let desk = desk.build().unwrap();
    let agent = runtime.open(desk.clone()).await.unwrap();
    model.push([order("pay", 1, WORD)]);
    let cut = run(&agent.conversation("main").await.unwrap(), "Pay").await;
    assert_eq!(
        (statuses(&cut), agent.erase(WORD).await.unwrap().effects),
        (vec![CallStatus::Unknown], usize::from(is_named))
    );

    runtime.restart().await.unwrap();
    let (agent, checked) = (runtime.open(desk).await.unwrap(), checks.cents());
    let repeats: &[_] = match is_named {
        true => &[("main", CallStatus::Unknown), ("other", CallStatus::Unknown)],
        false => &[("main", CallStatus::Denied)],
    };
    for &(key, status) in repeats {
        model.push([order("pay", 1, "███")]);
        let again = run(&agent.conversation(key).await.unwrap(), "Pay").await;
        assert_eq!(statuses(&again), [status], "{key}");
    }
    assert_eq!((ledger.cents(), checks.cents()), (vec![1], checked));
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn what_a_remote_server_keeps_is_reported() {
    let (model, runtime) = pool::start().await;
    let agent = runtime.open_for(define("desk").build().unwrap(), "ann").await.unwrap();
    agent.memory().write("people.md", WORD).await.unwrap();
    let [with, without] =
        [agent.conversation("with").await, agent.conversation("without").await].map(Result::unwrap);
    run(&with, format!("I am {WORD}.")).await;
    run(&without, "Hello").await;

    let erased = agent.erase(WORD).await.unwrap();
    assert_eq!(erased.conversations, ["with"]);
    assert!(erased.unreached[0].contains(agent.letta_id()), "{erased:?}");
    assert_gone(runtime.state_dir(), "quokka");
    assert!(!run(&without, "More").await.rebuilt && run(&with, "More").await.rebuilt);
    assert!(last_request(&model).mentions("I am ███."));
    assert!(model.requests()[2..].iter().all(|request| !request.mentions(WORD)));
    assert!(runtime.erase_tenant("ann").await.unwrap().unreached[0].contains("repository"));
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_number_in_a_calls_arguments_is_blanked_too() {
    let (model, runtime, ledger) = start_shop().await;
    let desk = define("desk").tool(ledger.tool(), Permission::Allow).build().unwrap();
    let agent = runtime.open_for(desk, "ann").await.unwrap();
    let chat = agent.conversation("main").await.unwrap();
    model.push([pay(915_550_134)]);
    run(&chat, Input::text("Pay").key("first").context(json!({"phone": 915_550_134}))).await;

    agent.erase("915550134").await.unwrap();
    assert_gone(runtime.state_dir(), "915550134");
    let outcome = chat.turn("first").await.unwrap().unwrap().outcome().await;
    assert_eq!(outcome.tool_calls[0].arguments, json!({"cents": "███"}));
    assert_eq!(run(&chat, "Thanks").await.status, letta_agent::Status::Completed);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_text_that_was_read_before_its_erasure_is_not_written_back() {
    let (_model, runtime, ledger) = start_shop().await;
    let agent = runtime.open_for(shop(&ledger), "ann").await.unwrap();
    let (memory, text) = (agent.memory(), format!("Knows {WORD}."));
    let version = async || {
        let files = memory.list().await.unwrap();
        files.into_iter().find(|file| file.path == "friend.md").map(|file| file.version)
    };
    memory.write("friend.md", "Knows nobody.").await.unwrap();
    memory.write("friend.md", &text).await.unwrap();
    let before = version().await;

    agent.erase(WORD).await.unwrap();
    assert_eq!(memory.write_if("friend.md", &text, before).await, Ok(false));
    assert_gone(runtime.state_dir(), "quokka");
    // The erasure's own version is not a change that a revert would have to keep.
    let reverted = memory.revert(|change| Some(change.version) == before).await.unwrap();
    assert_eq!(reverted.undone, ["friend.md"]);
    assert_eq!(memory.write_if("friend.md", "Knows Bo.", version().await).await, Ok(true));
    runtime.shutdown().await.unwrap();
}
