//! Reads pictures in the forms that hosts have them, within a limit.

use std::{fs, io::Read, path::Path, sync::Arc};

use base64::{
    Engine, alphabet,
    engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig},
};

use super::{Checked, Image, declared_type, describe_size, detect, invalid};
use crate::{
    types::{
        error::{Error, ErrorKind, Result},
        ids::sha256_hex,
    },
    util::threads::blocking,
};

const ANY_PADDING: GeneralPurpose = GeneralPurpose::new(
    &alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// Makes an [`Image`] as its constructors do, with another limit than their 5 MiB.
///
/// ```
/// use letta_agent::{ErrorKind, ImageLoader};
///
/// let refused = ImageLoader::new(8).bytes(*b"GIF89a and more").unwrap_err();
/// assert_eq!(refused.kind(), ErrorKind::ImageTooLarge);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ImageLoader {
    max_bytes: usize,
}

impl Default for ImageLoader {
    fn default() -> Self {
        Self::new(5 << 20)
    }
}

impl ImageLoader {
    /// Refuses a picture of more bytes, before decoding it or reading it all.
    pub fn new(max_bytes: usize) -> Self {
        Self { max_bytes }
    }

    /// Like [`Image::from_bytes`].
    pub fn bytes(self, bytes: impl Into<Vec<u8>>) -> Result<Image> {
        let bytes = bytes.into();
        self.check_size(bytes.len() as u64)?;
        let media_type = detect(&bytes)?;
        Ok(Image(Arc::new(Checked { media_type, sha256: sha256_hex(&bytes), bytes })))
    }

    /// Like [`Image::from_file`].
    pub async fn file(self, path: impl AsRef<Path>) -> Result<Image> {
        let path = path.as_ref().to_owned();
        if path.to_string_lossy().contains("://") {
            refuse_url(trim(&path.to_string_lossy()))?;
        }
        blocking(move || self.bytes(self.read_file(&path)?).map_err(|error| in_file(&path, &error)))
            .await
    }

    /// Like [`Image::from_base64`], so it takes a `data:` URL too.
    pub fn base64(self, text: &str) -> Result<Image> {
        let text = trim(text);
        if strip_data_scheme(text).is_some() {
            return self.data_url(text);
        }
        refuse_url(text)?;
        self.bytes(self.decode(text)?)
    }

    pub(super) fn data_url(self, url: &str) -> Result<Image> {
        let url = trim(url);
        let Some((header, payload)) = strip_data_scheme(url).and_then(|rest| rest.split_once(','))
        else {
            if strip_data_scheme(url).is_none() {
                refuse_url(url)?;
            }
            return Err(invalid("this is not a data URL; write data:image/png;base64,<data>"));
        };
        let declared = declared_type(header)?;
        if !header.split(';').any(|parameter| parameter.trim().eq_ignore_ascii_case("base64")) {
            return Err(invalid("the data URL is not base64; write data:image/png;base64,<data>"));
        }
        self.bytes(self.decode(payload)?)?.require(declared)
    }

    fn check_size(self, bytes: u64) -> Result<()> {
        if bytes <= self.max_bytes as u64 {
            return Ok(());
        }
        let message = format!(
            "the image has {bytes} bytes; scale it down to {}",
            describe_size(self.max_bytes)
        );
        Err(Error::new(ErrorKind::ImageTooLarge, message))
    }

    fn read_file(self, path: &Path) -> Result<Vec<u8>> {
        let unreadable = |error: std::io::Error| {
            invalid(format!("can't read the image {path:?}: {error}; check the path"))
                .with_source(error)
        };
        // Asked before opening, because opening a FIFO waits for a writer.
        let metadata = fs::metadata(path).map_err(unreadable)?;
        if !metadata.is_file() {
            return Err(invalid(format!("{path:?} is not a regular file; name an image file")));
        }
        self.check_size(metadata.len()).map_err(|error| in_file(path, &error))?;
        let mut bytes = Vec::new();
        // The file may have grown since.
        fs::File::open(path)
            .and_then(|file| {
                file.take((self.max_bytes as u64).saturating_add(1)).read_to_end(&mut bytes)
            })
            .map_err(unreadable)?;
        Ok(bytes)
    }

    fn decode(self, text: &str) -> Result<Vec<u8>> {
        let symbols = || text.chars().filter(|c| !c.is_whitespace());
        self.check_size(symbols().filter(|&c| c != '=').count() as u64 * 3 / 4)?;
        // Padding was not counted, and an endless run of it must not be copied.
        let standard = symbols().take(self.max_bytes.saturating_mul(2).max(4)).map(|c| match c {
            '-' => '+',
            '_' => '/',
            other => other,
        });
        ANY_PADDING.decode(standard.collect::<String>()).map_err(|error| {
            invalid("the image is not valid base64; check that it was copied whole")
                .with_source(error)
        })
    }
}

fn trim(text: &str) -> &str {
    text.trim_start_matches('\u{feff}').trim()
}

fn strip_data_scheme(text: &str) -> Option<&str> {
    let (scheme, rest) = text.split_at_checked("data:".len())?;
    scheme.eq_ignore_ascii_case("data:").then_some(rest)
}

/// The URL stays out of the error, since it may be signed.
fn refuse_url(text: &str) -> Result<()> {
    let in_scheme = |c: char| c.is_ascii_alphanumeric() || matches!(c, '+' | '-' | '.');
    if text.starts_with(|c: char| c.is_ascii_alphabetic())
        && text.trim_start_matches(in_scheme).starts_with(':')
    {
        let message = "the image is a URL, and URLs are never fetched; pass its bytes instead";
        return Err(Error::new(ErrorKind::ImageRemoteUrl, message));
    }
    Ok(())
}

fn in_file(path: &Path, error: &Error) -> Error {
    Error::new(error.kind(), format!("{path:?}: {error}"))
}
