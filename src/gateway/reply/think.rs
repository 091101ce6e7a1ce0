//! Takes reasoning out of a chat reply that begins with `<think>`, or whose template wrote that tag.

const OPEN: &str = "<think>";
const CLOSE: &str = "</think>";

/// A piece of a reply, parted into its two kinds.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Said {
    pub reasoning: String,
    pub text: String,
    /// Whether the text of the earlier pieces was reasoning too.
    pub takes_back: bool,
}

#[derive(Debug)]
pub(super) struct Think {
    state: State,
    /// Whether the model's last reply closed a tag that it hadn't opened.
    expects_unopened: bool,
    /// Whether this one has.
    closed_unopened: bool,
}

#[derive(Debug)]
enum State {
    /// Nothing but white space has been passed on. It holds what may be the start of the tag.
    Start(String),
    /// It holds all of the reasoning, of which the first `passed` bytes have gone out.
    Inside {
        all: String,
        passed: usize,
        was_opened: bool,
    },
    /// Text, unless a closing tag follows. It holds the end of what has gone out.
    Unopened(String),
    /// The white space after the closing tag is no part of the text.
    JustClosed,
    Text,
}

impl Think {
    pub(super) fn new(expects_unopened: bool) -> Self {
        Self { state: State::Start(String::new()), expects_unopened, closed_unopened: false }
    }

    /// Whether the reply began within its reasoning, if that was not as expected.
    pub(super) fn surprise(&self) -> Option<bool> {
        Some(self.closed_unopened).filter(|closed| *closed != self.expects_unopened)
    }

    pub(super) fn split(&mut self, piece: &str, said: &mut Said) {
        let inside = |was_opened| State::Inside { all: String::new(), passed: 0, was_opened };
        match &mut self.state {
            State::Text => said.text.push_str(piece),
            State::Start(held) if held.is_empty() && piece.trim().is_empty() => {
                said.text.push_str(piece)
            }
            State::Start(held) => {
                let start = std::mem::take(held) + piece;
                if let Some(rest) = start.trim_start().strip_prefix(OPEN) {
                    self.state = inside(true);
                    self.split(rest, said);
                } else if OPEN.starts_with(start.trim_start()) {
                    *held = start;
                } else {
                    let unopened = State::Unopened(String::new());
                    self.state = if self.expects_unopened { inside(false) } else { unopened };
                    self.split(&start, said);
                }
            }
            State::Inside { all, passed, was_opened } => {
                all.push_str(piece);
                let new = all.get(*passed..).unwrap_or_default();
                if let Some((reasoning, rest)) = new.split_once(CLOSE) {
                    said.reasoning.push_str(reasoning);
                    let rest = rest.to_owned();
                    (self.closed_unopened, self.state) = (!*was_opened, State::JustClosed);
                    return self.split(&rest, said);
                }
                let may_close = new.rsplit_once('<').filter(|(_, tag)| CLOSE[1..].starts_with(tag));
                let sure = may_close.map_or(new, |(before, _)| before);
                said.reasoning.push_str(sure);
                *passed += sure.len();
            }
            State::Unopened(end) => {
                let (passed, seen) = (end.len(), std::mem::take(end) + piece);
                let (before, rest) = seen.split_once(CLOSE).unzip();
                // An answer that speaks of the tags opens one, or has this one as a word of its own.
                if before.unwrap_or(&seen).contains(OPEN)
                    || before.is_some_and(|before| before.ends_with([' ', '`', '"', '\'']))
                {
                    self.state = State::Text;
                } else if let Some((before, rest)) = before.zip(rest) {
                    said.reasoning.push_str(before.get(passed..).unwrap_or_default());
                    said.takes_back = passed > 0;
                    (self.closed_unopened, self.state) = (true, State::JustClosed);
                    return self.split(rest, said);
                } else {
                    let kept = seen.char_indices().rev().take(CLOSE.len()).last();
                    *end = seen.get(kept.map_or(0, |(at, _)| at)..).unwrap_or_default().to_owned();
                }
                said.text.push_str(piece);
            }
            State::JustClosed if piece.trim().is_empty() => {}
            State::JustClosed => {
                self.state = State::Text;
                said.text.push_str(piece.trim_start());
            }
        }
    }

    /// The provider has a field for reasoning, so a tag that has yet to open is just text.
    pub(super) fn rule_out(&mut self, said: &mut Said) {
        match &self.state {
            State::Start(held) => said.text.push_str(held),
            State::Unopened(_) => {}
            _ => return,
        }
        self.state = State::Text;
    }

    /// What is left at the end. `is_whole` if the model chose to stop.
    pub(super) fn finish(&mut self, is_whole: bool, has_calls: bool) -> Said {
        match std::mem::replace(&mut self.state, State::Text) {
            State::Inside { all: text, was_opened: false, .. } if is_whole => {
                Said { text, ..Said::default() }
            }
            State::Start(text) => Said { text, ..Said::default() },
            // An answer that never closes the tag is one that merely begins with it.
            State::Inside { all, .. } if is_whole && !has_calls && !all.trim().is_empty() => {
                Said { text: format!("{OPEN}{all}"), ..Said::default() }
            }
            State::Inside { mut all, passed, .. } => {
                Said { reasoning: all.split_off(passed), ..Said::default() }
            }
            State::Unopened(_) | State::JustClosed | State::Text => Said::default(),
        }
    }
}
