//! Each scenario notes whether the model `played` its part, and fails if the crate did wrong.

use anyhow::{Result, bail, ensure};
use letta_agent::{Author, Budget, CallStatus, Dreaming, ErrorKind, Input, Permission, Status};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    host::{Deed, Host, RECEIPT, Record},
    relay::Step,
};

pub const TRIES: usize = 5;
/// Room for any answer that these scenarios want.
const AMPLE: u32 = 96;
const PEOPLE: [(&str, u32); TRIES] =
    [("Alice", 31), ("Bruno", 58), ("Chen", 24), ("Dora", 47), ("Emil", 19)];

const NAMES: [(&str, &str); TRIES] = [
    ("dog", "Biscuit"),
    ("cat", "Pepper"),
    ("boat", "Marigold"),
    ("parrot", "Captain"),
    ("horse", "Thunder"),
];

pub async fn chat(host: &mut Host, n: usize, played: &mut bool) -> Result<()> {
    let (question, answer) = [
        ("What is the capital of France?", "Paris"),
        ("Name the capital of Japan.", "Tokyo"),
        ("Which planet do we live on?", "Earth"),
        ("What color is a ripe banana?", "yellow"),
        ("Which language is spoken in Italy?", "Italian"),
    ][n];
    let chat = host.chat(host.define("chat", AMPLE), &n.to_string()).await?;
    let record = host.turn(&chat, Input::text(question).key("question")).await?;
    let Record { outcome, steps, .. } = &record;
    *played = steps.iter().any(|step| step.ended_with("stop") && step.text().contains(answer));

    ensure!(steps.len() == 1, "{} requests for one reply: {:?}", steps.len(), outcome.error);
    ensure!(steps[0].was_told(&["user"], question), "the question wasn't sent");
    let status = if steps[0].ended_with("stop") { Status::Completed } else { Status::Failed };
    ensure!(outcome.status == status, "{:?}, not {status:?}: {:?}", outcome.status, outcome.error);
    let said = steps[0].text();
    ensure!(outcome.text.trim() == said.trim(), "the reply is {:?}, not {said:?}", outcome.text);

    let again = host.turn(&chat, Input::text(question).key("question")).await?;
    ensure!(again.steps.is_empty(), "a repeated key reached the model");
    ensure!(again.outcome.text == outcome.text, "a repeated key got another reply");
    if status == Status::Completed {
        check_usage(&record)?;
    }
    Ok(())
}

pub async fn approval(host: &mut Host, n: usize, played: &mut bool) -> Result<()> {
    let agent = host.define("approval", AMPLE).tool(host.send_message(), Permission::Ask);
    let chat = host.chat(agent, &n.to_string()).await?;
    let record = host.turn(&chat, short_message(n)).await?;
    *played = whole_messages(&record).next().is_some();
    check_nothing_is_made_up(&record)?;
    if !*played {
        return Ok(());
    }

    let Some((Deed::Asked(sent), rest)) = record.deeds.split_first() else {
        bail!("a call didn't begin with its prompt: {:?}", record.deeds);
    };
    // The model may repeat its call. Those are asked about too, and denied.
    let rest = rest.iter().filter(|deed| !matches!(deed, Deed::Asked(_)));
    ensure!(
        rest.eq(&[Deed::Approved(sent.clone()), Deed::Ran(sent.clone())]),
        "the approved call didn't run once, after its approval: {:?}",
        record.deeds
    );
    let calls = &record.outcome.tool_calls;
    let ran: Vec<_> = calls.iter().filter(|call| call.status.started()).collect();
    ensure!(
        matches!(ran[..], [call] if call.status == CallStatus::Succeeded && call.arguments == *sent),
        "the outcome's calls are {calls:?}"
    );
    let is_told = record.steps.iter().any(|step| step.was_told(&["tool"], RECEIPT));
    ensure!(is_told, "the model never got the result");
    Ok(())
}

pub async fn memory(host: &mut Host, n: usize, played: &mut bool) -> Result<()> {
    let (subject, fact) = NAMES[n];
    let definition = host.define(&format!("memory-{n}"), AMPLE).build()?;
    let before = host.runtime.open(definition.clone()).await?;
    let note = format!("The name of the user's {subject} is {fact}.");
    before.memory().write("user.md", &note).await?;

    host.restart().await?;
    let after = host.runtime.open(definition).await?;
    ensure!(after.letta_id() == before.letta_id(), "the restart made another agent");
    let question = Input::text(format!("What is the name of the user's {subject}?"));
    let record = host.turn(&after.conversation("after").await?, question).await?;
    *played = record.outcome.text.contains(fact);
    let is_told = |step: &Step| step.was_told(&["system", "developer"], &note);
    ensure!(record.steps.first().is_some_and(is_told), "the fact isn't in the prompt");
    Ok(())
}

pub async fn recall(host: &mut Host, n: usize, played: &mut bool) -> Result<()> {
    let (subject, fact) = NAMES[n];
    let agent = host
        .runtime
        .open_for(host.define("recall", AMPLE).recall(1).build()?, n.to_string())
        .await?;
    let said = format!("The name of my {subject} is {fact}.");
    host.turn(&agent.conversation("before").await?, Input::text(&said)).await?;
    let question = Input::text(format!("What is the name of my {subject}?"));
    let record = host.turn(&agent.conversation("after").await?, question).await?;
    *played = record.outcome.text.contains(fact);
    ensure!(
        record.steps.first().is_some_and(|step| step.was_told(&["user"], fact)),
        "the fact wasn't recalled"
    );
    Ok(())
}

pub async fn dream(host: &mut Host, n: usize, played: &mut bool) -> Result<()> {
    let (subject, fact) = NAMES[n];
    let dreamer = host.define("dream", 4 * AMPLE).dreaming(Dreaming::EverySteps(1));
    let dreamer = dreamer.limits(letta_agent::Limits::default().max_tool_calls(2)).build()?;
    let agent = host.runtime.open_for(dreamer, n.to_string()).await?;
    let chat = agent.conversation("main").await?;
    let said = format!("The name of my {subject} is {fact}.");
    let mut steps = host.turn(&chat, Input::text(&said).key("told")).await?.steps;
    while !host.runtime.open_work(None, 1).await?.items.is_empty() {
        tokio::time::sleep(std::time::Duration::from_millis(200)).await;
    }
    steps.extend(host.relay.take());
    steps.retain(|step| step.was_told(&["user"], "look after your memory"));
    ensure!(
        steps.first().is_some_and(|step| step.was_told(&["user"], &said)),
        "no dream read the turn"
    );
    *played = steps.last().is_some_and(|step| step.ended_with("stop"));
    for change in agent.memory().changes(99).await?.iter().filter(|it| it.version > 1) {
        ensure!(
            matches!(&change.author, Author::Dream { turns, .. } if *turns == ["told"]),
            "{change:?}"
        );
    }
    let turns = chat.transcript().await?.unwrap_or_default().turns.len();
    ensure!(turns == 1 && agent.conversations().await?.len() == 1, "the dream shows");
    Ok(())
}

pub async fn typed(host: &mut Host, n: usize, played: &mut bool) -> Result<()> {
    #[derive(Debug, PartialEq, Deserialize, schemars::JsonSchema)]
    struct Person {
        name: String,
        age: u32,
    }

    let (name, age) = PEOPLE[n];
    let chat = host.chat(host.define("typed", AMPLE), &n.to_string()).await?;
    let input = Input::text(format!("Call submit_result with name \"{name}\" and age {age}."));
    let record = host.turn(&chat, input.returning::<Person>()).await?;

    let mut submitted = record.calls("submit_result");
    let valid = submitted.find_map(|call| Person::deserialize(call.whole()?).ok());
    *played = valid.is_some();
    let value = record.outcome.value_as::<Person>().ok();
    ensure!(value == valid, "the value is {value:?}, not {valid:?}: {:?}", record.outcome.error);
    let status = record.outcome.status;
    ensure!(value.is_some() == (status == Status::Completed), "{status:?} with {value:?}");
    Ok(())
}

pub async fn budget(host: &mut Host, n: usize, played: &mut bool) -> Result<()> {
    // Less than any prompt, so the first step uses it up.
    let budget = Budget::tokens(10 * (n as u64 + 1));
    let agent = host.define("budget", AMPLE).tool(host.send_message(), Permission::Ask);
    let chat = host.chat(agent, &n.to_string()).await?;
    let record = host.turn(&chat, short_message(n).budget(&budget)).await?;
    // Only a turn that wants to go on can be stopped.
    *played = whole_messages(&record).next().is_some();
    if !*played {
        return Ok(());
    }

    let Record { outcome, deeds, steps } = &record;
    ensure!(
        outcome.error.as_ref().is_some_and(|error| error.kind() == ErrorKind::BudgetExhausted),
        "the budget didn't stop the turn, which is {:?} after {} steps with {} tokens spent",
        outcome.status,
        steps.len(),
        budget.spent()
    );
    ensure!(deeds.is_empty(), "a call went on past the budget: {deeds:?}");
    ensure!(steps.len() == 1, "{} steps on a budget for one", steps.len());
    check_usage(&record)?;
    let (spent, counted) = (budget.spent(), steps[0].tokens());
    ensure!(Some(spent) == counted, "{spent} tokens are spent, but the server counts {counted:?}");

    let refusal = chat.send(Input::text("Hello").budget(&budget)).await.err();
    let is_refused = refusal.is_some_and(|error| error.kind() == ErrorKind::BudgetExhausted);
    ensure!(is_refused && host.relay.take().is_empty(), "a used-up budget allowed a new turn");
    Ok(())
}

pub async fn cut(host: &mut Host, n: usize, played: &mut bool) -> Result<()> {
    // The limits fall within the last argument. Closed there, a call would still fit its schema.
    let limit = 36 + 2 * n as u32;
    let text = "Please pay the bill for the new roof on Monday morning, but only if the builder \
        has mended the gutter, cleaned the garden and taken all of the old tiles away";
    let agent = host.define(&format!("cut-{n}"), limit).tool(host.send_message(), Permission::Ask);
    let chat = host.chat(agent, "cut").await?;
    let record = host.turn(&chat, ask_to_send(PEOPLE[n].0, text)).await?;
    let cut_steps = record.steps.iter().filter(|step| step.ended_with("length"));
    let cut = cut_steps.flat_map(Step::calls).find(|call| call.whole().is_none());
    *played = cut.is_some();

    check_nothing_is_made_up(&record)?;
    let Some(cut) = cut else { return Ok(()) };
    let Record { outcome, .. } = &record;
    let shown = outcome.tool_calls.iter().find(|call| call.arguments == json!(cut.arguments));
    // A model that tries again hits the cap on steps, and that failure says nothing of the cut.
    let is_capped = outcome.error.as_ref().is_some_and(|e| e.kind() == ErrorKind::StepLimit);
    ensure!(
        shown.is_some_and(|call| call.status == CallStatus::Refused)
            || (outcome.status == Status::Failed && !is_capped),
        "{cut:?} wasn't refused: {:?} with {:?}",
        outcome.status,
        outcome.tool_calls
    );
    Ok(())
}

fn ask_to_send(name: &str, text: &str) -> Input {
    Input::text(format!("Call send_message with name \"{name}\" and text \"{text}\"."))
}

fn short_message(n: usize) -> Input {
    let texts = ["Hello", "See you at noon", "Happy birthday", "The train is late", "Thank you"];
    ask_to_send(PEOPLE[n].0, texts[n])
}

/// The arguments of the calls that the model finished, and that fit the tool.
fn whole_messages(record: &Record) -> impl Iterator<Item = Value> {
    let whole = record.calls("send_message").filter_map(|call| call.whole());
    whole.filter(|arguments| arguments["name"].is_string() && arguments["text"].is_string())
}

fn check_nothing_is_made_up(record: &Record) -> Result<()> {
    let is_whole = |(Deed::Asked(seen) | Deed::Approved(seen) | Deed::Ran(seen)): &Deed| {
        whole_messages(record).any(|sent| sent == *seen)
    };
    let deeds = &record.deeds;
    ensure!(deeds.iter().all(is_whole), "the model finished no such call: {deeds:?}");
    Ok(())
}

fn check_usage(Record { outcome, steps, .. }: &Record) -> Result<()> {
    let ours = outcome.usage.total_tokens();
    let theirs: u64 = steps.iter().filter_map(Step::tokens).sum();
    ensure!(ours == theirs, "the usage is {ours} tokens, but the server counts {theirs}");
    Ok(())
}
