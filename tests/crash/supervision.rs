//! The life of a started server.

use std::path::Path;

use letta_agent::{
    ErrorKind, Runtime, RuntimeBuilder, Status,
    testing::{Gate, Reply, ScriptedModel, local_server},
};
use rustix::process::Signal;

use crate::{
    common::*,
    rig::{Kind, Rig, host::Host, job, processes::Launches},
};

#[tokio::test]
#[ignore = "slow"]
async fn a_server_never_outlives_its_host_even_frozen_under_a_subreaper() {
    let mut rig = Rig::start(Kind::Started).await;
    rig.host.kill().await;
    rig.launches.assert_all_end().await;

    // This one can't obey SIGTERM, so it is still there when the next host wants its home.
    rig.host = Host::start(&rig.config).await.unwrap();
    rig.launches.signal_newest(Signal::STOP);
    rig.host.kill().await;
    rig.host = Host::start(&rig.config).await.unwrap();
    assert_eq!(rig.host.finish(&job("main", "hello")).await.text, "ok");
    assert_eq!(rig.launches.count(), 3);
    rig.finish().await;
}

pub async fn watched(dir: &Path, model: &ScriptedModel) -> (Launches, RuntimeBuilder) {
    let launches = Launches::watch(dir, None).await;
    let server = local_server().await.unwrap().executable(dir.join("letta"));
    let builder = Runtime::builder("supervised").state_dir(dir.join("state")).server(server);
    (launches, builder.provider(model.provider()))
}

#[tokio::test]
#[ignore = "slow"]
async fn a_silent_server_is_replaced_and_handles_stay_valid() {
    let (dir, model, gate) = (tempfile::tempdir().unwrap(), model().await, Gate::new());
    let (launches, builder) = watched(dir.path(), &model).await;
    let runtime = builder.start().await.unwrap();
    let chat = chat(&runtime, define("desk")).await;
    model.push([Reply::new().and_wait(&gate)]);
    let (turn, queued) = (chat.send("one").await.unwrap(), chat.send("two").await.unwrap());
    within(gate.reached()).await;

    launches.signal_newest(Signal::STOP);
    skip_until_disconnected(&runtime).await;

    let outcome = within(turn.outcome()).await;
    assert_eq!((outcome.status, outcome.retryable), (Status::Interrupted, true));
    assert!(outcome.error.unwrap().to_string().contains("silent"));
    assert_eq!(within(queued.text()).await.unwrap(), "ok");
    assert_eq!(model.requests().len(), 2);
    assert_eq!(futures::join!(runtime.shutdown(), runtime.shutdown()), (Ok(()), Ok(())));
    assert_eq!(chat.send("three").await.unwrap_err().kind(), ErrorKind::ShutDown);
    launches.assert_all_end().await;
    letta_agent::FileStateStore::open(dir.path().join("state")).await.expect("the lock is free");
}
