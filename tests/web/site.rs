//! The web example's router and agent, on a throwaway runtime and a free port.

#[path = "../../examples/web/app.rs"]
mod app;
#[path = "../../examples/web/desk.rs"]
mod desk;
#[path = "../../examples/web/live.rs"]
mod live;

use std::{path::Path, time::Duration};

use letta_agent::testing::{Reply, ScriptedModel, TestRuntime};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    net::TcpListener,
    process::{Child, Command},
};

use crate::common::{example, within};

/// A square of 8 by 8 pixels.
pub const PNG: &str = "iVBORw0KGgoAAAANSUhEUgAAAAgAAAAICAIAAABLbSncAAAACXBIWXMAAAPoAAAD6AG1e1JrAAAAEklEQVR4nGP4z8CAFWEXHbQSACj/P8Fu7N9hAAAAAElFTkSuQmCC";

pub struct Site {
    pub url: String,
    /// Plays the example's demo, unless replies are pushed.
    pub model: ScriptedModel,
    pub runtime: TestRuntime,
}

impl Site {
    pub async fn start() -> Self {
        let model = ScriptedModel::start(desk::script).await.unwrap();
        let runtime =
            TestRuntime::start_with(&model, |builder| builder.provider(model.vision_provider()));
        let runtime = runtime.await.unwrap();
        let definition = desk::definition(ScriptedModel::VISION_MODEL).unwrap();
        let agent = runtime.open(definition).await.unwrap();
        let router = app::router(&runtime, agent, runtime.state_dir().join("uploads")).unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        tokio::spawn(axum::serve(listener, router).into_future());
        Self { url, model, runtime }
    }
}

/// The example as a process of its own, on its demo model.
pub struct Program {
    pub url: String,
    process: Child,
}

impl Program {
    pub async fn start(home: &Path, port: &str) -> Self {
        let mut command = example::command("web", home).await;
        let mut process = command.args(["--port", port]).spawn().unwrap();
        let mut lines = BufReader::new(process.stdout.take().unwrap()).lines();
        let line = within(lines.next_line()).await.unwrap().expect("it should print its address");
        Self { url: line.split(' ').nth(1).unwrap().to_owned(), process }
    }

    /// Presses Ctrl-C.
    pub async fn stop(self) {
        let pid = self.process.id().unwrap().to_string();
        Command::new("sh").args(["-c", "kill -INT $0", &pid]).status().await.unwrap();
        let output = within(self.process.wait_with_output()).await.unwrap();
        assert!(output.status.success(), "{output:?}");
    }
}

/// A reply that streams for longer than any test waits.
pub fn endless() -> Reply {
    (0..2000).fold(Reply::new(), |reply, _| {
        reply.and_text("and so on ").and_delay(Duration::from_millis(50))
    })
}
