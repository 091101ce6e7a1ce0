//! Whose notes are, and that none is lost, repeated or too large for the model.

use letta_agent::{
    Agent, AgentDefinitionBuilder, CallStatus, Conversation, Decision, ErrorKind, Input,
    ModelSettings, Permission, Runtime, Tool,
    testing::{Gate, Reply, ScriptedModel, TestRuntime},
};
use serde_json::json;

use crate::{
    common::{
        memory::*,
        unreliable::{Mishap, Unreliable},
        *,
    },
    planting::{Order, assert_gone, order},
};

async fn open<const N: usize>(
    runtime: &Runtime,
    definition: AgentDefinitionBuilder,
    keys: [&str; N],
) -> (Agent, [Conversation; N]) {
    let (agent, mut chats) = (runtime.open(definition.build().unwrap()).await.unwrap(), Vec::new());
    for key in keys {
        chats.push(agent.conversation(key).await.unwrap());
    }
    (agent, chats.try_into().unwrap())
}

/// Its `refund` is named by its amount, and gives its memo back.
fn shop_of_strangers(id: &str, ledger: &Ledger, permission: Permission) -> AgentDefinitionBuilder {
    let refund =
        Tool::with_state("refund", "Refunds", ledger.clone(), |ledger, it: Order, cx| async move {
            ledger.enter(it.cents, cx);
            Ok(it.memo)
        });
    define_for_strangers(id).tool(refund.once_per(|it: Order| it.cents.to_string()), permission)
}

async fn prompt(model: &ScriptedModel, chat: &Conversation) -> String {
    run(chat, "Hello").await.into_result().unwrap();
    last_request(model).system()
}

#[tokio::test]
async fn a_strangers_notes_and_past_stay_within_their_conversation() {
    let (model, runtime) = start().await;
    let (agent, [first, second]) =
        open(&runtime, define_for_strangers("desk"), ["customer-42", "customer-43"]).await;
    agent.memory().write("policy.md", "Refunds take 5 days.").await.unwrap();
    run(&first, "My card is Quokka-4111.").await;
    let calls = [
        write("card.md", "Quokka-4111"),
        write("old/card.md", "Quokka-4000"),
        edit("policy.md", "5", "0"),
        search("quokka"),
    ];
    let [saved, _, refused, found] = results_of(&model, &first, calls).await;
    assert!(saved == "Saved." && refused.contains("can't change it"), "{refused}");
    assert_eq!(found.lines().filter(|line| line.contains("Quokka")).count(), 3, "{found}");
    first.compact().await.unwrap();
    let shown = prompt(&model, &first).await;
    assert!(
        shown.contains("Quokka-4111") && shown.contains("5 days") && !shown.contains("Quokka-4000")
    );

    model.take_requests();
    let place = found.split(['[', ']']).find(|part| part.starts_with("past/")).unwrap();
    let list = Reply::call("memory_list", json!({}));
    let [listed, ..] =
        results_of(&model, &second, [list, search("card"), read("card.md"), read(place)]).await;
    assert!(listed.contains("policy.md") && !listed.contains("card.md"));
    assert!(model.requests().iter().all(|it| !it.mentions("Quokka") && it.mentions("5 days")));

    let fork = first.fork("fork").await.unwrap();
    fork.memory().edit("card.md", "4111", "4222").await.unwrap();
    assert!(prompt(&model, &fork).await.contains("Quokka-4222"));
    assert_eq!(first.memory().read("card.md").await.unwrap(), "Quokka-4111");
    agent.erase("4222").await.unwrap();
    assert!(prompt(&model, &fork).await.contains("Quokka-███"));
    for chat in [&first, &fork] {
        chat.forget().await.unwrap();
    }
    assert_eq!(
        first.memory().write("late.md", "Quokka").await.unwrap_err().kind(),
        ErrorKind::NotFound
    );
    assert_gone(runtime.state_dir(), "quokka");
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_stranger_learns_only_that_a_named_effect_is_done() {
    let ((model, runtime), ledger) = (pool::start().await, Ledger::default());
    for (id, permission) in [("at-once", Permission::Allow), ("parked", Permission::Defer)] {
        let (agent, [first, second]) =
            open(&runtime, shop_of_strangers(id, &ledger, permission), ["a", "b"]).await;
        model.push([order("refund", 7, "Quokka")]);
        let parked = run(&first, "Refund").await.tool_calls.remove(0).approval_id;
        model.push([order("refund", 7, "mine")]);
        let mut outcome = run(&second, "Refund").await;
        if let Some(id) = parked {
            agent
                .resolve(&id, Decision::approved_by("Quokka").reason("Quokka asked"))
                .await
                .unwrap()
                .outcome()
                .await;
            eventually(async || {
                (second.transcript().await.unwrap()?.turns.get(1)?.status).map(drop)
            })
            .await;
        } else {
            assert_eq!(outcome.tool_calls.remove(0).status, CallStatus::Succeeded);
        }
        run(&second, "And?").await;
        assert!(
            last_request(&model).mentions("and is done")
                && !last_request(&model).mentions("Quokka")
        );
        assert!(!json!(second.transcript().await.unwrap()).to_string().contains("Quokka"));
    }
    assert_eq!(ledger.cents(), [7, 7]);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
#[ignore = "slow"]
async fn a_write_over_unseen_text_is_refused_and_an_edit_goes_through() {
    let (model, runtime) = pool::start().await;
    let (agent, [slow, quick]) = open(&runtime, define("desk"), ["slow", "quick"]).await;
    agent.memory().write("list.md", "tea").await.unwrap();
    let gate = Gate::new();
    // The first call's result is followed by a fresh prompt, which the second call hasn't seen.
    let both = Reply::new().and_wait(&gate).and_call("memory_list", json!({}));
    model.push([both.and_call("memory_write", json!({"path": "list.md", "content": "tea, milk"}))]);
    let turn = slow.send("Add milk").await.unwrap();
    within(gate.reached()).await;
    assert_eq!(results_of(&model, &quick, [write("list.md", "tea, jam")]).await, ["Saved."]);
    model.take_requests();
    model.push([write("list.md", "tea, jam, milk")]);
    gate.open();
    within(turn.text()).await.unwrap();
    let refusal = model.requests()[0].tool_results().remove(1);
    assert!(refusal.contains("haven't seen") && refusal.contains("tea, jam"), "{refusal}");
    assert!(agent.memory().read("list.md").await.unwrap().ends_with("tea, jam, milk"));

    // A file in a directory is seen by reading it, in this turn or an earlier one.
    agent.memory().write("people/ann.md", "Likes tea.\nLives in Oslo.").await.unwrap();
    let delete = Reply::call("memory_delete", json!({"path": "people/ann.md"}));
    let [edited, refused] =
        results_of(&model, &slow, [edit("people/ann.md", "tea", "jam"), delete]).await;
    assert!(edited == "Saved." && refused.contains("Oslo"), "{refused}");
    results_of(&model, &quick, [read("people/ann.md")]).await;
    let again = [write("people/ann.md", "Moved."), write("people/ann.md", "Moved again.")];
    assert_eq!(results_of(&model, &quick, again).await, ["Saved."; 2]);

    let (memory, version) = (agent.memory(), agent.memory().changes(1).await.unwrap()[0].version);
    assert!(memory.list().await.unwrap().iter().any(|file| file.version == version));
    for (wanted, writes) in
        [(None, false), (Some(version - 1), false), (Some(version), true), (Some(version), false)]
    {
        assert_eq!(memory.write_if("people/ann.md", "The host's.", wanted).await, Ok(writes));
    }
    assert_eq!(memory.write_if("new.md", "New.", None).await, Ok(true));
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_change_shows_at_once_and_once_in_every_format() {
    let model = model().await;
    let providers = [model.anthropic_provider(), model.openai_provider(), model.google_provider()];
    let runtime = TestRuntime::start_with(&model, |it| {
        providers.into_iter().fold(it, |it, provider| it.provider(provider))
    });
    let runtime = runtime.await.unwrap();
    let models = [
        ScriptedModel::MODEL,
        ScriptedModel::ANTHROPIC_MODEL,
        ScriptedModel::OPENAI_MODEL,
        ScriptedModel::GOOGLE_MODEL,
    ];
    let strangers = models
        .iter()
        .zip(1..)
        .map(|(name, n)| define_for_strangers(&format!("desk-{n}")).model(*name));
    for definition in strangers.chain([define("shared")]) {
        let (_, [chat]) = open(&runtime, definition, ["main"]).await;
        chat.memory().write("hours.md", "Opens at nine.").await.unwrap();
        model.take_requests();
        results_of(
            &model,
            &chat,
            [edit("hours.md", "nine", "ten"), read("hours.md"), search("hours")],
        )
        .await;
        chat.memory().edit("hours.md", "ten", "nine").await.unwrap();
        run(&chat, "And now?").await;
        let times = |request: &letta_agent::testing::ModelRequest| {
            ["at nine", "at ten"].map(|it| request.system().matches(it).count())
        };
        assert_eq!(
            Vec::from_iter(model.requests().iter().map(times)),
            [[1, 0], [0, 1], [0, 1], [0, 1], [1, 0]]
        );
    }
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_change_shows_though_the_store_failed_while_it_was_copied_to_letta() {
    let ((model, runtime, store), gate) = (Unreliable::start(true, |it| it).await, Gate::new());
    let (_, [chat]) = open(&runtime, define("desk"), ["main"]).await;
    run(&chat, "Hello").await;
    store.hook.plan("put versions/", Mishap::Wait(gate.clone()));
    let fail = async {
        within(gate.reached()).await;
        store.hook.plan("get memory/", Mishap::Unanswered);
        gate.open();
    };
    let (results, ()) =
        tokio::join!(results_of(&model, &chat, [write("tea.md", "Likes oolong.")]), fail);
    assert!(results == ["Saved."] && !store.hook.has_plans());
    assert!(model.requests().pop().unwrap().system().contains("Likes oolong."));
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
async fn without_a_gateway_a_strangers_notes_are_shown_with_the_tools() {
    let (model, runtime) = start_unguarded().await;
    let (_, [chat]) = open(&runtime, define_for_strangers("desk"), ["main"]).await;
    results_of(&model, &chat, [write("tea.md", "Likes oolong.")]).await;
    run(&chat, "Hello").await;
    assert!(last_request(&model).json()["tools"].to_string().contains("Likes oolong."));
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
#[ignore = "slow"]
async fn what_is_always_shown_fits_the_window() {
    let (model, runtime) = start().await;
    let narrow = |it: AgentDefinitionBuilder| {
        it.model_settings(ModelSettings::default().context_window(16_384))
    };
    let note = |n: usize| format!("[note {n}] {}", "word ".repeat(1_158));
    for define in [define as fn(&str) -> _, |_| define_for_strangers("strangers")] {
        let (_, [chat]) = open(&runtime, narrow(define("desk")), ["narrow"]).await;
        for n in 0..6 {
            chat.memory().write(&format!("{n}.md"), &note(n)).await.unwrap();
        }
        let refusal = chat.memory().write("6.md", &note(6)).await.unwrap_err();
        assert_error(
            &refusal,
            ErrorKind::MemoryRefused,
            "can have 39321; shorten some, or move them",
        );
        assert!(
            results_of(&model, &chat, [write("6.md", "word ".repeat(1_000).as_str())]).await[0]
                .contains("39321")
        );

        // It gets a smaller model once it has more.
        let (_, [chat]) = open(&runtime, define("desk"), ["narrow"]).await;
        for n in 6..11 {
            chat.memory().write(&format!("{n}.md"), &note(n)).await.unwrap();
        }
        assert_eq!(prompt(&model, &chat).await.matches("[note ").count(), 11);
        let (_, [chat]) = open(&runtime, narrow(define("desk")), ["narrow"]).await;
        let shown = prompt(&model, &chat).await;
        assert_eq!(
            (shown.matches("[note ").count(), shown.matches("no room to show").count()),
            (6, 5)
        );
        let [refused, rest] = results_of(
            &model,
            &chat,
            [write("9.md", "Short."), edit("8.md", "[note 8]", "[note]")],
        )
        .await;
        assert!(refused.contains("[note 9]") && rest == "Saved.", "{rest}");
        assert!(chat.memory().read("9.md").await.unwrap().ends_with(&note(9)));
    }
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
#[ignore = "slow"]
async fn a_write_lands_once_though_its_turn_resumes_and_makes_it_again() {
    let ((model, mut runtime), gate) = (start().await, Gate::new());
    let desk = || define("desk").resume_after_crash();
    let (agent, [chat]) = open(&runtime, desk(), ["main"]).await;
    agent.memory().write("list.md", "tea").await.unwrap();
    let changes = || {
        [
            edit("list.md", "tea", "tea, milk"),
            edit("list.md", "tea, milk", "tea, oat milk"),
            write("day.md", "Monday"),
        ]
    };
    model.push(changes().into_iter().chain([Reply::text("Done").and_wait(&gate)]));
    chat.send(Input::text("Add milk").key("k")).await.unwrap();
    within(gate.reached()).await;
    agent.memory().write("day.md", "Tuesday").await.unwrap();
    model.push(changes());
    assert!(files::kill_letta_in(runtime.state_dir()));
    runtime.restart().await.unwrap();

    let (agent, [chat]) = open(&runtime, desk(), ["main"]).await;
    assert_eq!(
        run(&chat, Input::text("Add milk").key("k")).await.into_result().unwrap().text,
        "ok"
    );
    assert!(agent.memory().read("list.md").await.unwrap().ends_with("\ntea, oat milk"));
    assert!(agent.memory().read("day.md").await.unwrap().ends_with("Tuesday"));
    assert_eq!(agent.memory().changes(99).await.unwrap().len(), 6);
    runtime.shutdown().await.unwrap();
}

#[tokio::test]
#[ignore = "slow"]
async fn a_rewind_undoes_the_changes_that_nothing_later_rests_on() {
    let (model, runtime) = pool::start().await;
    for definition in [define("shared"), define_for_strangers("strangers")] {
        let (_, [chat]) = open(&runtime, definition, ["main"]).await;
        let (memory, mut turns) = (chat.memory(), 1..);
        let mut say = async |replies: Vec<Reply>| {
            model.push(replies);
            run(&chat, Input::text("Note").key(turns.next().unwrap().to_string()))
                .await
                .into_result()
                .unwrap();
        };
        say(vec![write("a.md", "one"), write("b.md", "one")]).await;
        say(vec![edit("a.md", "one", "two")]).await;
        let delete = Reply::call("memory_delete", json!({"path": "b.md"}));
        say(vec![
            edit("a.md", "two", "three"),
            delete,
            write("new/c.md", "three"),
            write("d.md", "three"),
        ])
        .await;
        memory.edit("d.md", "three", "three and the host's").await.unwrap();

        let mut reverted = chat.rewind("3").await.unwrap().memory;
        reverted.undone.retain(|path| path != "new/MEMORY.md");
        assert_eq!(
            json!([reverted.undone, reverted.kept]),
            json!([["a.md", "b.md", "new/c.md"], ["d.md"]])
        );
        assert_eq!(chat.rewind("2").await.unwrap().memory.undone, ["a.md"]);
        let shown = prompt(&model, &chat).await;
        assert_eq!(
            ["\none", "\ntwo", "\nthree"].map(|it| shown.matches(it).count()),
            [2, 0, 1],
            "{shown}"
        );
        assert!(memory.list().await.unwrap().iter().all(|file| !file.path.starts_with("new/")));

        // Undoing half of a move would lose the line.
        say(vec![write("e.md", "one"), edit("a.md", "one", "moved")]).await;
        memory.edit("a.md", "moved", "moved to e.md").await.unwrap();
        assert_eq!(chat.rewind("4").await.unwrap().memory.kept, ["a.md", "e.md"]);
    }
    runtime.shutdown().await.unwrap();
}
