//! How a review or a tool tells its turn that it waits for somebody else.
//!
//! While a turn rests, it holds no place that another needs, its time limits stand still, and a crash
//! uses up none of its attempts.

use futures::future::BoxFuture;
use tokio::sync::{mpsc::UnboundedSender, oneshot};

/// What the turn's driver is asked to do. It drops the sender once it has.
pub(crate) enum Pause {
    Begin(oneshot::Sender<()>),
    End(oneshot::Sender<()>),
    /// The turn's task waits, perhaps for longer than Letta lets a call take. So the attempt is to
    /// end, and the next is to begin once the task has.
    UntilTaskEnds(Box<WaitingTask>),
}

pub(crate) struct WaitingTask {
    pub reason: String,
    pub ended: BoxFuture<'static, ()>,
    pub cancel: Box<dyn FnOnce() + Send>,
}

#[derive(Clone, Debug)]
pub(crate) struct Pauses(pub UnboundedSender<Pause>);

impl Pauses {
    /// Returns once the journal says that the turn rests.
    pub(crate) async fn begin(&self) {
        self.ask(Pause::Begin).await;
    }

    /// Returns once the turn may go on.
    pub(crate) async fn end(&self) {
        self.ask(Pause::End).await;
    }

    pub(crate) fn until_task_ends(&self, task: WaitingTask) {
        let _ = self.0.send(Pause::UntilTaskEnds(Box::new(task)));
    }

    async fn ask(&self, pause: fn(oneshot::Sender<()>) -> Pause) {
        let (done, is_done) = oneshot::channel();
        let _ = self.0.send(pause(done));
        let _ = is_done.await;
    }
}
