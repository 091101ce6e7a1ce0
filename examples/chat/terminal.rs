//! Reads lines and Ctrl-C, and draws messages. It works the same on a terminal and on a pipe.

use std::io::{BufRead, IsTerminal, Write, stdin, stdout};

use letta_agent::{CallStatus, Event, Message, Part, Role, ToolCall, sanitize};
use tokio::sync::mpsc;

pub enum Typed {
    Line(String),
    Interrupt,
    End,
}

pub struct Terminal {
    lines: mpsc::Receiver<String>,
    interrupts: mpsc::Receiver<()>,
    mid_line: bool,
}

impl Terminal {
    pub fn new() -> Self {
        let (typed, lines) = mpsc::channel(1);
        // A thread, since a read of standard input can't be cancelled and would hold up the exit.
        std::thread::spawn(move || {
            for line in stdin().lock().split(b'\n').map_while(Result::ok) {
                let line = String::from_utf8_lossy(&line).trim_start_matches('\u{feff}').to_owned();
                if typed.blocking_send(line).is_err() {
                    return;
                }
            }
        });
        let (pressed, interrupts) = mpsc::channel(1);
        tokio::spawn(async move {
            while tokio::signal::ctrl_c().await.is_ok() {
                let _ = pressed.try_send(());
            }
        });
        Self { lines, interrupts, mid_line: false }
    }

    pub async fn read(&mut self, label: &str) -> Typed {
        self.end_line();
        self.write(label);
        let typed = tokio::select! {
            line = self.lines.recv() => line.map_or(Typed::End, Typed::Line),
            Some(()) = self.interrupts.recv() => Typed::Interrupt,
        };
        match &typed {
            Typed::Line(_) if stdin().is_terminal() => self.mid_line = false,
            Typed::Line(line) => self.write(&sanitize(line)),
            _ => {}
        }
        self.end_line();
        typed
    }

    pub async fn interrupted(&mut self) {
        if self.interrupts.recv().await.is_none() {
            std::future::pending().await
        }
    }

    pub fn say(&mut self, text: &str) {
        self.end_line();
        self.write(&format!("{}\n", sanitize(text)));
    }

    /// Says something that is no part of the conversation.
    pub fn note(&mut self, text: &str) {
        let (dim, plain) = if stdout().is_terminal() { ("\x1b[2m", "\x1b[0m") } else { ("", "") };
        self.end_line();
        self.write(&format!("{dim}{}{plain}\n", sanitize(text)));
    }

    pub fn show_event(&mut self, event: &Event) {
        match event {
            Event::Text { text, .. } if self.mid_line => self.write(&sanitize(text)),
            Event::Text { text, .. } => {
                self.write(&format!("agent> {}", sanitize(text.trim_start())))
            }
            Event::ToolCall { call, .. } if call.name != "ask_user" => {
                self.note(&format!("  {} {}", call.name, brief(&call.arguments.to_string())));
            }
            Event::ToolResult { call, .. } => self.show_result(call),
            Event::Progress { text, .. } => self.note(&format!("  {text}")),
            Event::Waiting { reason, .. } => self.note(&format!("  waiting: {reason}")),
            Event::Retry { reason, .. } => self.note(&format!("  retrying: {reason}")),
            _ => {}
        }
    }

    pub fn show_message(&mut self, message: &Message) {
        let who = if message.role == Role::User { "you" } else { "agent" };
        for part in &message.parts {
            match part {
                Part::Text { text, .. } => self.say(&format!("{who}> {text}")),
                Part::Image { image, .. } => {
                    self.note(&format!("  [{}, {} bytes]", image.media_type, image.size))
                }
                Part::ToolCall { call, .. } => self.show_result(call),
                _ => {}
            }
        }
    }

    fn show_result(&mut self, call: &ToolCall) {
        let status = match call.status {
            CallStatus::Succeeded => String::new(),
            other => format!(" ({other:?})").to_lowercase(),
        };
        self.note(&format!(
            "  {}{status} → {}",
            call.name,
            brief(call.output.as_deref().unwrap_or_default())
        ));
    }

    pub fn end_line(&mut self) {
        if self.mid_line {
            self.write("\n");
            self.mid_line = false;
        }
    }

    fn write(&mut self, text: &str) {
        // A reader that has gone away, such as `head`, is no reason to abandon a turn.
        let _ = stdout().write_all(text.as_bytes()).and_then(|()| stdout().flush());
        self.mid_line = self.mid_line || !text.ends_with('\n');
    }
}

fn brief(text: &str) -> String {
    let line = text.split_whitespace().collect::<Vec<_>>().join(" ");
    match line.char_indices().nth(100) {
        Some((end, _)) => format!("{}…", &line[..end]),
        None => line,
    }
}
