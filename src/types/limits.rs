use std::time::Duration;

use super::{
    error::{Error, ErrorKind, Result},
    nesting::{ArgumentLimits, MAX_DEPTH, MAX_STEP_ARGUMENT_BYTES},
};

/// Letta cuts a longer output in the middle.
pub(crate) const MAX_TOOL_OUTPUT_CHARS: usize = 32_000;

/// Letta gives up on a tool call after this long, so the crate's deadline has to come first.
pub(crate) const LETTA_TOOL_TIMEOUT: Duration = Duration::from_secs(300);
pub(crate) const MAX_TOOL_TIMEOUT: Duration = Duration::from_secs(299);

/// Bounds on an agent's turns. No timeout counts the wait for a person, or for a model that is down.
///
/// ```
/// # use std::time::Duration;
/// let limits = letta_agent::Limits::default()
///     .tool_timeout(Duration::from_secs(5))
///     .prompt_expiry(Duration::from_secs(600));
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Limits {
    pub(crate) tool_timeout: Duration,
    pub(crate) tool_calls: u32,
    pub(crate) arguments: ArgumentLimits,
    pub(crate) tool_output_chars: usize,
    pub(crate) input_chars: usize,
    pub(crate) queued_turns: usize,
    pub(crate) images: usize,
    pub(crate) image_bytes: usize,
    pub(crate) result_retries: u32,
    pub(crate) question_chars: usize,
    pub(crate) question_options: usize,
    pub(crate) response_chars: usize,
    pub(crate) idle: Duration,
    pub(crate) total: Duration,
    pub(crate) cancel: Duration,
    pub(crate) prompt_expiry: Option<Duration>,
    pub(crate) parked_expiry: Option<Duration>,
    pub(crate) resumes: u32,
    pub(crate) resume_within: Duration,
    pub(crate) waiting_inputs: usize,
    pub(crate) reminders: usize,
    pub(crate) agent_depth: u32,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            tool_timeout: Duration::from_secs(30),
            tool_calls: 100,
            arguments: ArgumentLimits::default(),
            tool_output_chars: MAX_TOOL_OUTPUT_CHARS,
            input_chars: 250_000,
            queued_turns: 5_000,
            images: 4,
            image_bytes: 10 << 20,
            result_retries: 2,
            question_chars: 1_000,
            question_options: 12,
            response_chars: 2_000,
            idle: Duration::from_secs(10 * 60),
            total: Duration::from_secs(6 * 60 * 60),
            cancel: Duration::from_secs(5),
            prompt_expiry: None,
            parked_expiry: None,
            resumes: 3,
            waiting_inputs: 1_000,
            reminders: 20,
            agent_depth: 3,
            resume_within: Duration::from_secs(24 * 60 * 60),
        }
    }
}

impl Limits {
    /// The deadline of a tool that has none of its own: 1 ms to 299 s, 30 s by default.
    pub fn tool_timeout(self, tool_timeout: Duration) -> Self {
        Self { tool_timeout, ..self }
    }

    /// Tool calls in one turn, 100 by default. Later ones are refused, and a model that asks for
    /// ten more is stopped.
    pub fn max_tool_calls(self, tool_calls: u32) -> Self {
        Self { tool_calls, ..self }
    }

    /// Bytes of one call's arguments, as JSON: 1 MiB by default, and at most 4 MiB, which is also
    /// the limit for all of a step's calls together. A larger call is refused, and the model is told.
    /// On Letta Code 0.34.98 one call can have 2 MB, whatever the limit.
    ///
    /// The refused call's [arguments](crate::ToolCall::arguments) are then its first 2,000 bytes,
    /// as a string.
    pub fn max_tool_argument_bytes(mut self, bytes: usize) -> Self {
        self.arguments.bytes = bytes;
        self
    }

    /// Levels of objects and lists in a call's arguments: 1 to 100, which is the default. A deeper
    /// call is refused, and the model is told.
    pub fn max_tool_argument_depth(mut self, depth: usize) -> Self {
        self.arguments.depth = depth;
        self
    }

    /// Characters of a tool's output that the model gets: 100 to 32,000, which is the default and
    /// Letta's own limit. The text of a tool's error is cut there too.
    pub fn max_tool_output_chars(self, tool_output_chars: usize) -> Self {
        Self { tool_output_chars, ..self }
    }

    /// Characters of text in one input, 250,000 by default.
    pub fn max_input_chars(self, input_chars: usize) -> Self {
        Self { input_chars, ..self }
    }

    /// Turns of one conversation that are queued or running, 5,000 by default. A further `send` is
    /// [`Busy`](ErrorKind::Busy), unless its key is known. An approval's follow-up is always taken.
    ///
    /// That error is retryable and has no [owner](crate::Error::owner). A round of `run_until` is
    /// refused in the same way. Turns that a crash left behind don't count.
    pub fn max_queued_turns(self, queued_turns: usize) -> Self {
        Self { queued_turns, ..self }
    }

    /// Images in one input or one tool's result, 4 by default. With 0, none are taken.
    pub fn max_images(self, images: usize) -> Self {
        Self { images, ..self }
    }

    /// Bytes of all the images in one input or result: 10 MiB by default, and at most 64 MiB, since
    /// Letta closes the link at a larger message. [`ImageLoader`](crate::ImageLoader) limits each.
    pub fn max_total_image_bytes(self, image_bytes: usize) -> Self {
        Self { image_bytes, ..self }
    }

    /// How many chances the model gets to mend a [typed result](crate::Input::returning), 2 by
    /// default.
    pub fn max_result_retries(self, result_retries: u32) -> Self {
        Self { result_retries, ..self }
    }

    /// Characters of a question that the model [asks](crate::AgentDefinitionBuilder::ask_user),
    /// 1,000 by default.
    pub fn max_question_chars(self, question_chars: usize) -> Self {
        Self { question_chars, ..self }
    }

    /// Options that such a question offers, 12 by default. With 0, every answer is typed.
    pub fn max_question_options(self, question_options: usize) -> Self {
        Self { question_options, ..self }
    }

    /// Characters of a person's answer or reason, 2,000 by default.
    pub fn max_response_chars(self, response_chars: usize) -> Self {
        Self { response_chars, ..self }
    }

    /// How long a turn may go without a sign of progress, 10 minutes by default.
    pub fn idle_timeout(self, idle: Duration) -> Self {
        Self { idle, ..self }
    }

    /// How long a turn may take in all, 6 hours by default. It counts from zero again after the
    /// turn has waited out a failure of its model or its hook.
    pub fn total_timeout(self, total: Duration) -> Self {
        Self { total, ..self }
    }

    /// How long a cancel waits for Letta to confirm, 5 s by default. Without a confirmation, the
    /// next turn waits as long again and then continues in a fork.
    pub fn cancel_timeout(self, cancel: Duration) -> Self {
        Self { cancel, ..self }
    }

    /// How long a prompt stays open before it counts as a no. By default it stays open.
    pub fn prompt_expiry(self, expiry: Duration) -> Self {
        Self { prompt_expiry: Some(expiry), ..self }
    }

    /// How long a parked approval waits before it is denied. By default it waits for ever.
    ///
    /// If no host has its agent open or serves it then, it is denied when one next does.
    pub fn parked_expiry(self, expiry: Duration) -> Self {
        Self { parked_expiry: Some(expiry), ..self }
    }

    /// How often one turn may [resume](crate::guide::recovery#turns-that-resume) after a crash that
    /// it may have caused, or go on after Letta has forgotten its tools. The default is 3. With 0,
    /// no turn resumes.
    pub fn max_resumes(self, resumes: u32) -> Self {
        Self { resumes, ..self }
    }

    /// How long after it was queued a turn may still resume, and how long a background turn waits at
    /// one step for its model or its hook. The default is a day.
    pub fn resume_within(self, resume_within: Duration) -> Self {
        Self { resume_within, ..self }
    }

    /// How many inputs can wait in one conversation's [inbox](crate::Inbox): 1,000.
    pub fn max_waiting_inputs(self, waiting_inputs: usize) -> Self {
        Self { waiting_inputs, ..self }
    }

    /// How many [reminders](crate::AgentDefinitionBuilder::reminders) the model can have in one
    /// conversation: 20.
    pub fn max_reminders(self, reminders: usize) -> Self {
        Self { reminders, ..self }
    }

    /// How many levels of [agents](crate::Tool::agent) can work below a turn: 3.
    pub fn max_agent_depth(self, agent_depth: u32) -> Self {
        Self { agent_depth, ..self }
    }

    pub(crate) fn validate(&self) -> Result<()> {
        check_tool_timeout(self.tool_timeout)?;
        let spans = [
            Some(self.idle),
            Some(self.total),
            Some(self.cancel),
            Some(self.resume_within),
            self.prompt_expiry,
            self.parked_expiry,
        ];
        let lengths = [self.input_chars, self.question_chars, self.response_chars];
        let problem = if spans.contains(&Some(Duration::ZERO)) || lengths.contains(&0) {
            "a limit on time or text is zero; give it a positive value"
        } else if !(100..=MAX_TOOL_OUTPUT_CHARS).contains(&self.tool_output_chars) {
            "the limit on tool output is out of range; use 100 to 32,000 characters"
        } else if !(1..=MAX_STEP_ARGUMENT_BYTES).contains(&self.arguments.bytes) {
            "the limit on the size of arguments is out of range; use 1 byte to 4 MiB"
        } else if !(1..=MAX_DEPTH).contains(&self.arguments.depth) {
            "the limit on the depth of arguments is out of range; use 1 to 100 levels"
        } else if self.queued_turns == 0 {
            "the limit on queued turns is zero; give it a positive value"
        } else if self.image_bytes > 64 << 20 {
            "the limit on images is out of range; use up to 64 MiB"
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::InvalidDefinition, problem))
    }
}

pub(crate) fn check_tool_timeout(timeout: Duration) -> Result<()> {
    if (Duration::from_millis(1)..=MAX_TOOL_TIMEOUT).contains(&timeout) {
        return Ok(());
    }
    let message = format!("a tool timeout of {timeout:?} is out of range; use 1 ms to 299 s");
    Err(Error::new(ErrorKind::InvalidDefinition, message))
}
