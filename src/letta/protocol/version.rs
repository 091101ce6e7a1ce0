//! Versions of Letta Code, and which of them this release is tested with.

use std::fmt;

/// The version of Letta Code that this release installs, and the oldest that it works with.
pub const LETTA_VERSION: &str = "0.34.12";

/// Each of these opens what the others wrote.
const TESTED: [&str; 2] = [LETTA_VERSION, "0.34.98"];

/// Three numbers, and perhaps a suffix such as `-next.1`, which no comparison looks at.
#[derive(Clone, Debug)]
pub(crate) struct Version {
    numbers: [u64; 3],
    text: String,
}

impl Version {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b".-+".contains(&byte);
        let mut numbers = text.split(['.', '-', '+']).map(|number| number.parse().ok());
        let numbers = [numbers.next()??, numbers.next()??, numbers.next()??];
        text.bytes().all(is_plain).then(|| Self { numbers, text: text.to_owned() })
    }

    /// The tested versions, for a message.
    pub(crate) fn tested() -> String {
        TESTED.join(" or ")
    }

    pub(crate) fn is_tested(&self) -> bool {
        TESTED.contains(&self.text.as_str())
    }

    pub(crate) fn is_older_than(&self, other: &Self) -> bool {
        self.numbers < other.numbers
    }

    pub(crate) fn is_supported(&self) -> bool {
        Self::parse(LETTA_VERSION).is_some_and(|oldest| !self.is_older_than(&oldest))
    }

    /// Whether an input can begin without entering the queue, and so the ledger. Later versions
    /// refuse every such input, while one that may queue works on all.
    pub(crate) fn starts_inputs_directly(&self) -> bool {
        self.text == LETTA_VERSION
    }

    /// Whether it forgets the start of a conversation that has many bytes for its tokens.
    pub(crate) fn loads_only_the_end(&self) -> bool {
        self.text != LETTA_VERSION
    }

    /// Whether it sends no frame of over 4 MiB, and cancels a turn that needs one.
    pub(crate) fn drops_large_frames(&self) -> bool {
        self.text != LETTA_VERSION
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

#[cfg(test)]
mod tests {
    use super::Version;

    #[test]
    fn versions_compare_by_number_and_only_exact_ones_are_tested() {
        for (text, is_supported, is_tested) in [
            ("0.32.18", false, false),
            ("0.34.9", false, false),
            ("0.34.12", true, true),
            ("0.34.50", true, false),
            ("0.34.98", true, true),
            ("0.34.98-next.1", true, false),
            ("0.34.100", true, false),
            ("1.0.0+build", true, false),
        ] {
            let version = Version::parse(text).unwrap();
            assert_eq!((version.is_supported(), version.is_tested()), (is_supported, is_tested));
        }
        for text in ["", "0.34", "latest", "0.34.x", "0.34.12 and more", "1.2.3-\u{1b}[0m"] {
            assert!(Version::parse(text).is_none(), "{text:?}");
        }
    }
}
