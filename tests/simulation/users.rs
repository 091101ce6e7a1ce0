//! The people and programs outside the replicas. Each goes to any replica that is up, and tries
//! again under the same key until it has an answer.

use std::{collections::BTreeSet, convert::Infallible, sync::Arc, time::Duration};

use futures::{FutureExt, future::join_all};
use letta_agent::{ErrorKind, Input, Outcome, Result, Schedule, Status, TranscriptStore};
use tokio::{
    sync::oneshot,
    time::{sleep, timeout},
};

use crate::{
    host::{Host, decide},
    letta::StandIn,
    machine::{now, time_of_day},
    plan::{
        DAY, DOOMED, ERASED, Erasure, Job, KIOSK, PLACES, Place, RESEARCHER, TICK, Way, budget,
        export_link, millis, note,
    },
    promises::{PROBE, Promise},
    world::World,
};

/// How long a user waits for a replica that doesn't answer.
const PATIENCE: Duration = Duration::from_secs(20);
const PAUSE: Duration = Duration::from_secs(2);
const FAULTS_IN_A_DAY: u32 = 100;
const FAULTS_IN_AN_ERASURE: u32 = 4;

/// All that happens in a life: work under faults until it has all ended, an audit in calm,
/// the erasure of a text, the loss of Letta's disk, and the erasure of a conversation and an agent.
pub async fn live(world: Arc<World>, letta: StandIn) {
    let (world, plan) = (&world, &world.plan);
    world.state().faults.budget = FAULTS_IN_A_DAY;
    let offered = plan.jobs.iter().filter(|job| job.way != Way::Task && job.place != DOOMED);
    let again = offered.clone().filter(|job| job.is_doubled);
    let jobs = offered.chain(again).enumerate().map(|(user, job)| submit(world, user, job));
    let rewinds = plan.rewinds.iter().map(|(at, place, turns)| rewind(world, *at, *place, *turns));
    let notes = plan.notes.iter().enumerate().map(|(number, it)| teach(world, number, it.0, it.1));

    let work = async {
        let others = async {
            futures::join!(join_all(jobs), join_all(rewinds), join_all(notes), schedule(world))
        };
        let (erased, _) = futures::join!(erase_at_work(world), others);
        settle(world).await;
        erased
    };
    let erased = tokio::select! {
        biased;
        erased = work => erased,
        never = manage(world) => match never {},
    };
    world.state().faults.budget = 0;
    for place in PLACES.into_iter().filter(|at| plan.jobs.iter().any(|job| job.place == *at)) {
        audit(world, place).await;
    }
    settle(world).await;
    for tenant in ["ann", "bob"] {
        audit_tasks_and_spending(world, tenant).await;
    }
    let list = async |host: Host| host.runtime.unfinished_turns().await;
    let unfinished = insist(world, "list unfinished turns", list).await;
    world.book().close(plan, &unfinished);
    if let Some(erasure) = erased {
        require_gone(world, &letta, DOOMED, erasure).await;
    }

    let place = plan.jobs[0].place;
    world.state().faults.budget = FAULTS_IN_AN_ERASURE;
    erase_text(world, place).await;
    audit_restored(world, place, "after the erasure").await;
    world.state().faults.budget = FAULTS_IN_AN_ERASURE;
    lose_lettas_disk(world, &letta, place).await;
    audit_restored(world, place, "after the loss").await;

    world.state().faults.budget = FAULTS_IN_AN_ERASURE;
    for (job, erasure) in [(0, Erasure::Conversation), (plan.jobs.len() / 2, Erasure::Agent)] {
        erase(world, plan.jobs[job].place, erasure).await;
        require_gone(world, &letta, plan.jobs[job].place, erasure).await;
    }
}

/// One request. `None` if no replica is up, or the one that took it gave no answer.
async fn ask<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
    world: &World,
    what: &str,
    request: impl FnOnce(Host) -> F + Send + 'static,
) -> Option<Result<T>> {
    let (answer, answered) = oneshot::channel();
    let request = move |host| request(host).map(|result| drop(answer.send(result))).boxed();
    {
        let state = world.state();
        let open =
            state.doors.iter().enumerate().filter_map(|(at, door)| Some((at, door.as_ref()?)));
        let (replica, door) = world.dice(what).choice(Vec::from_iter(open))?;
        world.log(format_args!("USER asks replica {replica} to {what}"));
        door.send(Box::new(request)).ok()?;
    }
    world.stir();
    let answer = timeout(PATIENCE, answered).await.ok()?.ok()?;
    if let Err(error) = &answer {
        world.log(format_args!("USER can't {what}: {error:?}"));
    }
    Some(answer)
}

/// Repeats a request until it succeeds.
async fn insist<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
    world: &World,
    what: &str,
    request: impl FnOnce(Host) -> F + Clone + Send + 'static,
) -> T {
    world.book().waits.push(what.to_owned());
    loop {
        if let Some(Ok(done)) = ask(world, what, request.clone()).await {
            world.book().waits.retain(|other| other != what);
            return done;
        }
        sleep(PAUSE).await;
    }
}

async fn submit(world: &Arc<World>, user: usize, job: &Job) {
    // Only inputs with the same context are merged.
    let context = Some(job.number).filter(|_| job.way != Way::Burst);
    let input = Input::text(job.text()).key(job.key()).context(context);
    let what = format!("take job {} from user {user}", job.number);
    sleep(job.at).await;
    world.book().offered.entry(job.number).or_insert_with(now);
    match job.way {
        Way::Send | Way::Cancel(_) => send(world, &what, job, input).await,
        _ => post(world, &what, job, input).await,
    }
}

async fn post(world: &World, what: &str, job: &Job, input: Input) {
    let Job { number, place, way, .. } = *job;
    let (key, offered) = (job.key(), now());
    let post = async move |host: Host| {
        let inbox = host.inbox(place)?;
        match way {
            Way::Later(span) | Way::Withdraw(span) => {
                inbox.send_at(time_of_day(offered + span), input).await
            }
            Way::Burst => inbox.merging(Duration::from_secs(1)).send(input).await,
            Way::Replace => inbox.replacing().send(input).await,
            _ => inbox.send(input).await,
        }
    };
    insist(world, what, post).await;
    // An offer that got no answer may still arrive, and bring a withdrawn input back.
    if let Way::Withdraw(span) = way
        && now() < offered + PATIENCE
    {
        sleep(span).await;
        let withdraw = async move |host: Host| host.inbox(place)?.withdraw(&key).await;
        match ask(world, &format!("withdraw job {number}"), withdraw).await {
            Some(Ok(false)) => {}
            Some(Ok(true)) => return world.book().withdrawn_jobs.push(number),
            _ => return,
        }
    }
    world.book().accepted.entry(number).or_insert_with(now);
}

async fn send(world: &Arc<World>, what: &str, job: &Job, input: Input) {
    let Job { number, place, way, .. } = *job;
    let witness = world.clone();
    let send = async move |host: Host| {
        let turn = host.chat(place).await?.send(input).await?;
        witness.book().accepted.insert(number, now());
        let outcome = match way {
            Way::Cancel(span) => sleep(span).then(|()| turn.cancel()).await,
            _ => turn.outcome().await,
        };
        witness.book().answered(number, outcome);
        Ok(())
    };
    // A turn that resumes needs no sender once it is accepted, unless its hook fails, which frees its
    // key. Any other is its sender's to follow.
    loop {
        ask(world, what, send.clone()).await;
        {
            let mut book = world.book();
            if book.failed_hooks.remove(&job.key()) {
                book.accepted.remove(&number);
            }
            let resumes = place.agent != KIOSK;
            let is_final = |it: &Outcome| it.sent || it.status == Status::Cancelled;
            let has_ended = book.answers.get(&number).is_some_and(is_final);
            if has_ended || resumes && book.accepted.contains_key(&number) {
                return;
            }
        }
        sleep(PAUSE).await;
    }
}

/// Decides the parked calls.
async fn manage(world: &World) -> Infallible {
    loop {
        sleep(Duration::from_secs(7)).await;
        let list = async |host: Host| host.runtime.pending_approvals().await;
        for parked in ask(world, "list approvals", list).await.into_iter().flatten().flatten() {
            let (id, decision) = (parked.id.clone(), decide(world, &parked.id, &parked.arguments));
            let is_doomed = parked.origin.tenant.as_deref() == Some(DOOMED.tenant);
            let resolve = async move |host: Host| {
                let tenant = parked.origin.tenant.as_ref().unwrap();
                let agent = host.agent(&parked.origin.agent, tenant).await?;
                agent.resolve(&parked.id, decision).await.map(drop)
            };
            if let Some(Ok(())) = ask(world, &format!("resolve {id}"), resolve).await
                && !is_doomed
            {
                world.book().resolved.insert(id);
            }
        }
    }
}

/// Reports the end of a long call's work.
pub async fn complete(world: Arc<World>, call: usize, id: String, span: Duration) {
    sleep(span).await;
    let what = format!("complete call {call} as {id}");
    let report = async move |host: Host| host.runtime.complete(&id, Ok(export_link(call))).await;
    if insist(&world, &what, report).await {
        world.book().completed.insert(call);
    }
}

async fn schedule(world: &World) {
    let Some(place) = world.plan.schedule else { return };
    let set = async move |host: Host| {
        let every = Schedule::every(DAY / 4)?;
        host.inbox(place)?.schedule("tick", every, Input::event(TICK)).await
    };
    insist(world, "set the schedule", set).await;
    sleep(DAY / 2).await;
    let before = world.book().ticks();
    world.book().waits.push("get the schedule's next turn".to_owned());
    while world.book().ticks() == before {
        sleep(PAUSE).await;
    }
    world.book().waits.retain(|what| !what.contains("schedule"));
    let end = async move |host: Host| host.inbox(place)?.unschedule("tick").await;
    insist(world, "end the schedule", end).await;
}

async fn rewind(world: &World, at: Duration, place: Place, turns: usize) {
    sleep(at).await;
    let read = async move |host: Host| host.chat(place).await?.transcript().await;
    let transcript = insist(world, &format!("read {place:?} at {at:?}"), read).await;
    let mut spared =
        Vec::from_iter(transcript.into_iter().flat_map(|it| it.turns).flat_map(|it| it.key));
    let Some(target) = spared.drain(spared.len().saturating_sub(turns)..).next() else { return };
    let what = format!("rewind {place:?} to before {target}");
    let rewind = async move |host: Host| host.chat(place).await?.rewind(target).await;
    for _ in 0..5 {
        match ask(world, &what, rewind.clone()).await {
            Some(Ok(rewound)) => return world.book().rewound(place, rewound),
            Some(Err(error)) if error.kind() == ErrorKind::NotFound => return,
            Some(Err(error)) if error.kind() == ErrorKind::Busy => {}
            _ => world.book().doubtful_rewinds.push((place, spared.clone())),
        }
        sleep(PAUSE).await;
    }
}

async fn teach(world: &World, number: usize, at: Duration, place: Place) {
    sleep(at).await;
    let write = async move |host: Host| {
        let agent = host.agent(place.agent, place.tenant).await?;
        agent.memory().write(&format!("note-{number}.md"), &note(number)).await
    };
    insist(world, &format!("write note {number}"), write).await;
}

/// Waits until nothing is owed to anyone, and the crate lists no work either.
async fn settle(world: &World) {
    loop {
        sleep(PAUSE).await;
        if world.book().owed(&world.plan).is_some() {
            continue;
        }
        let list = async |host: Host| host.runtime.open_work(None, 10).await;
        let open = insist(world, "list open work", list).await.items;
        let mut book = world.book();
        book.open_work = open.iter().map(|work| (work.kind, work.id.clone())).collect();
        if open.is_empty() && book.owed(&world.plan).is_none() {
            return;
        }
    }
}

async fn post_text(world: &World, place: Place, key: &'static str, text: &'static str) {
    let post = async move |host: Host| host.inbox(place)?.send(Input::text(text).key(key)).await;
    insist(world, &format!("take the input {key:?}"), post).await;
}

async fn answer_to(world: &World, place: Place, key: &'static str) -> Outcome {
    let outcome = async move |host: Host| host.inbox(place)?.outcome(key).await;
    world.book().waits.push(format!("get the answer to {key:?} in {place:?}"));
    loop {
        sleep(Duration::from_millis(500)).await;
        if let Some(outcome) = insist(world, "find an answer", outcome).await {
            world.book().waits.clear();
            return outcome;
        }
    }
}

/// Erases a word from every agent, while inputs that have it are waiting and running.
async fn erase_text(world: &World, place: Place) {
    for key in ["first", "second"] {
        post_text(world, place, key, ERASED).await;
    }
    let list = async |host: Host| host.runtime.agents(None, 100).await;
    sleep(millis(&mut world.dice("erase"), 0..300)).await;
    let agents = insist(world, "list the agents", list).await.items.into_iter();
    let mut agents = BTreeSet::from_iter(agents.map(|agent| (agent.id, agent.tenant.unwrap())));
    agents.insert((place.agent.to_owned(), place.tenant.to_owned()));
    for (id, tenant) in agents {
        let what = format!("erase a word from {id} of {tenant}");
        let erase = async move |host: Host| host.agent(&id, &tenant).await?.erase(ERASED).await;
        insist(world, &what, erase).await;
    }
    for key in ["first", "second"] {
        let outcome = answer_to(world, place, key).await;
        world.book().require(
            Promise::Finished,
            outcome.status == Status::Completed,
            format_args!("{outcome:?}"),
        );
    }
    // The record of an erasure whose caller got no answer has the word until a replica finishes it.
    world.book().waits.push("see the word gone".to_owned());
    while world.store.find(ERASED).iter().any(|key| key.starts_with("erasing/")) {
        sleep(PAUSE).await;
    }
    world.book().waits.clear();
    let found = places_with(world, ERASED).await;
    world.book().require(Promise::Kept, found.is_empty(), format_args!("the word is in {found:?}"));
}

/// Twice, so that the second loss may come in the middle of the restoring.
async fn lose_lettas_disk(world: &World, letta: &StandIn, place: Place) {
    post_text(world, place, "meanwhile", "Hello").await;
    for longest in [200, 3_000] {
        sleep(millis(&mut world.dice("loss"), 0..longest)).await;
        world.log("Letta LOSES its disk");
        letta.lose_disk();
        world.stir();
    }
    let outcome = answer_to(world, place, "meanwhile").await;
    world.book().require(
        Promise::Finished,
        outcome.status == Status::Completed,
        format_args!("{outcome:?}"),
    );
}

async fn audit_restored(world: &World, place: Place, key: &'static str) {
    world.state().faults.budget = 0;
    post_text(world, place, key, PROBE).await;
    let outcome = answer_to(world, place, key).await;
    world.book().audit_restored(&world.plan, place, &outcome);
}

/// Sends one more turn, to see what the model is shown, and reads the transcript.
async fn audit(world: &World, place: Place) {
    post_text(world, place, "probe", PROBE).await;
    let outcome = answer_to(world, place, "probe").await;
    let read = async move |host: Host| host.chat(place).await?.transcript().await;
    let transcript = insist(world, "read the transcript", read).await.unwrap_or_default();
    world.book().audit(&world.plan, place, &outcome, &transcript);
}

async fn audit_tasks_and_spending(world: &World, tenant: &'static str) {
    let read = async move |host: Host| {
        let (researcher, mut outcomes) = (host.agent(RESEARCHER, tenant).await?, Vec::new());
        for task in researcher.conversations().await? {
            if let Some(turn) = researcher.conversation(&task.key).await?.turn(&task.key).await? {
                outcomes.push(turn.outcome().await);
            }
        }
        Ok((outcomes, host.runtime.spent(&budget(tenant)).await?))
    };
    let (outcomes, spent) = insist(world, "read the tasks and the budget", read).await;
    let mut book = world.book();
    outcomes.into_iter().for_each(|outcome| book.task_has_ended(&world.plan, tenant, outcome));
    if world.plan.has_hook {
        book.check_spending(tenant, spent);
    }
}

/// Fills an inbox, and erases its conversation or its agent while the turns run.
async fn erase_at_work(world: &World) -> Option<Erasure> {
    let (span, erasure) = world.plan.erasure?;
    let jobs = Vec::from_iter(world.plan.jobs.iter().filter(|job| job.place == DOOMED));
    sleep(jobs[0].at).await;
    let began = now();
    for job in jobs {
        let input = Input::text(job.text()).key(job.key()).context(job.number);
        let post = async move |host: Host| host.inbox(DOOMED)?.send(input).await;
        insist(world, &format!("take job {}", job.number), post).await;
    }
    // An offer that got no answer may still arrive, and rightly begin the conversation anew.
    (now() < began + PATIENCE).then_some(())?;
    sleep(span).await;
    erase(world, DOOMED, erasure).await;
    Some(erasure)
}

async fn erase(world: &World, place: Place, erasure: Erasure) {
    let erase = async move |host: Host| match erasure {
        Erasure::Conversation => host.chat(place).await?.forget().await,
        Erasure::Agent => {
            host.runtime.delete_agent(place.agent, Some(place.tenant)).await.map(drop)
        }
    };
    insist(world, &format!("erase the {erasure:?} of {place:?}"), erase).await;
    world.log(format_args!("USER has erased the {erasure:?} of {place:?}"));
}

/// Searches for the text of the erased jobs. Letta keeps that of a forgotten conversation, and a
/// task's is also in the call that handed it over.
async fn require_gone(world: &World, letta: &StandIn, place: Place, erasure: Erasure) {
    let is_whole = erasure == Erasure::Agent;
    let is_erased = |job: &&Job| {
        job.way != Way::Task
            && (job.place == place || is_whole && job.place.shares_agent_with(place))
    };
    for tag in world.plan.jobs.iter().filter(is_erased).map(Job::tag) {
        let mut found = places_with(world, &tag).await;
        // A server that was down drops its copy once it is back.
        let give_up = now() + Duration::from_secs(300);
        while is_whole && letta.remembers(&tag) && now() < give_up {
            sleep(PAUSE).await;
        }
        found.extend((is_whole && letta.remembers(&tag)).then(|| "Letta".to_owned()));
        let why = format_args!("{tag} was erased, but is in {found:?}");
        world.book().require(Promise::Kept, found.is_empty(), why);
    }
}

async fn places_with(world: &World, text: &str) -> Vec<String> {
    let mut found = world.store.find(text);
    for id in world.transcripts.list("").await.unwrap() {
        let lines = world.transcripts.load(&id).await.unwrap().unwrap();
        found.extend(lines.concat().contains(text).then(|| format!("the transcript {id}")));
    }
    found
}
