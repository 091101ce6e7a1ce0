//! Takes reasoning out of a chat reply that begins with `<think>`.

const OPEN: &str = "<think>";
const CLOSE: &str = "</think>";

/// A piece of a reply, parted into its two kinds.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Said {
    pub reasoning: String,
    pub text: String,
}

#[derive(Debug)]
pub(super) enum Think {
    /// Nothing but white space has been passed on. It holds what may be the start of the tag.
    Start(String),
    /// It holds all since the opening tag, of which the first `passed` bytes have gone out.
    Inside {
        all: String,
        passed: usize,
    },
    /// The white space after the closing tag is no part of the text.
    JustClosed,
    Text,
}

impl Default for Think {
    fn default() -> Self {
        Self::Start(String::new())
    }
}

impl Think {
    pub(super) fn split(&mut self, piece: &str, said: &mut Said) {
        match self {
            Self::Text => said.text.push_str(piece),
            Self::Start(held) if held.is_empty() && piece.trim().is_empty() => {
                said.text.push_str(piece)
            }
            Self::Start(held) => {
                let start = std::mem::take(held) + piece;
                if let Some(rest) = start.trim_start().strip_prefix(OPEN) {
                    *self = Self::Inside { all: String::new(), passed: 0 };
                    self.split(rest, said);
                } else if OPEN.starts_with(start.trim_start()) {
                    *held = start;
                } else {
                    *self = Self::Text;
                    said.text.push_str(&start);
                }
            }
            Self::Inside { all, passed } => {
                all.push_str(piece);
                let new = all.get(*passed..).unwrap_or_default();
                if let Some((reasoning, rest)) = new.split_once(CLOSE) {
                    said.reasoning.push_str(reasoning);
                    let rest = rest.to_owned();
                    *self = Self::JustClosed;
                    return self.split(&rest, said);
                }
                let may_close = new.rsplit_once('<').filter(|(_, tag)| CLOSE[1..].starts_with(tag));
                let sure = may_close.map_or(new, |(before, _)| before);
                said.reasoning.push_str(sure);
                *passed += sure.len();
            }
            Self::JustClosed if piece.trim().is_empty() => {}
            Self::JustClosed => {
                *self = Self::Text;
                said.text.push_str(piece.trim_start());
            }
        }
    }

    /// The provider has a field for reasoning, so a tag that has yet to open is just text.
    pub(super) fn rule_out(&mut self, said: &mut Said) {
        if let Self::Start(held) = self {
            said.text.push_str(held);
            *self = Self::Text;
        }
    }

    /// What is left at the end. `is_whole_answer` if the model chose to stop, and made no call.
    pub(super) fn finish(&mut self, is_whole_answer: bool) -> Said {
        match std::mem::replace(self, Self::Text) {
            Self::Start(text) => Said { text, ..Said::default() },
            // An answer that never closes the tag is one that merely begins with it.
            Self::Inside { all, .. } if is_whole_answer && !all.trim().is_empty() => {
                Said { text: format!("{OPEN}{all}"), ..Said::default() }
            }
            Self::Inside { mut all, passed } => {
                Said { reasoning: all.split_off(passed), ..Said::default() }
            }
            Self::JustClosed | Self::Text => Said::default(),
        }
    }
}
