//! Pictures for a turn, checked before anything is recorded or sent.

use std::{fmt, fs, io::Read, path::Path, sync::Arc};

use base64::{
    Engine, alphabet,
    engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig, general_purpose::STANDARD},
};

use crate::{
    error::{Error, ErrorKind, Result},
    fs::blocking,
    ids::sha256_hex,
    message::ImageRef,
};

const MIB: usize = 1024 * 1024;
const MAX_BYTES: usize = 5 * MIB;
const MAX_PER_TURN: usize = 4;
const MAX_BYTES_PER_TURN: usize = 10 * MIB;

const PNG: &str = "image/png";
const JPEG: &str = "image/jpeg";
const GIF: &str = "image/gif";
const WEBP: &str = "image/webp";

const ANY_PADDING: GeneralPurpose = GeneralPurpose::new(
    &alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// A PNG, JPEG, GIF or WebP picture of up to 5 MiB. Clones share its bytes.
///
/// The type is told from the first bytes, never from a name. A turn takes up to 4 pictures and
/// 10 MiB. URLs are never fetched.
#[derive(Clone, PartialEq, Eq)]
pub struct Image(Arc<Checked>);

#[derive(PartialEq, Eq)]
struct Checked {
    media_type: &'static str,
    sha256: String,
    bytes: Vec<u8>,
}

impl Image {
    /// Takes the content of an image file.
    pub fn from_bytes(bytes: impl Into<Vec<u8>>) -> Result<Self> {
        let bytes = bytes.into();
        check_size(bytes.len() as u64)?;
        let media_type = detect(&bytes)?;
        Ok(Self(Arc::new(Checked { media_type, sha256: sha256_hex(&bytes), bytes })))
    }

    /// Reads a regular file. One that is too large is refused unread.
    pub async fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref().to_owned();
        if path.to_string_lossy().contains("://") {
            refuse_url(trim(&path.to_string_lossy()))?;
        }
        blocking(move || {
            Self::from_bytes(read_file(&path)?).map_err(|error| in_file(&path, &error))
        })
        .await
    }

    /// Decodes base64, or a `data:` URL. White space, missing padding and the URL-safe alphabet
    /// are all fine.
    pub fn from_base64(text: &str) -> Result<Self> {
        let text = trim(text);
        if strip_data_scheme(text).is_some() {
            return Self::from_data_url(text);
        }
        refuse_url(text)?;
        Self::from_bytes(decode(text)?)
    }

    /// Decodes a `data:image/png;base64,...` URL. The type that it declares must be the true one.
    pub fn from_data_url(url: &str) -> Result<Self> {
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
        Self::from_bytes(decode(payload)?)?.require(declared)
    }

    /// Checks a declared type, such as an upload's `Content-Type`, against the true one.
    ///
    /// Case and parameters are ignored, `image/jpg` means JPEG, and `image/*` or nothing fits all.
    pub fn check_type(self, declared: &str) -> Result<Self> {
        self.require(declared_type(declared)?)
    }

    /// `image/png`, `image/jpeg`, `image/gif` or `image/webp`.
    pub fn media_type(&self) -> &'static str {
        self.0.media_type
    }

    /// The SHA-256 of its bytes in hex, by which a transcript refers to it.
    pub fn sha256(&self) -> &str {
        &self.0.sha256
    }

    /// Its bytes. Transcripts don't hold them, so a host that shows pictures later keeps these.
    pub fn bytes(&self) -> &[u8] {
        &self.0.bytes
    }

    pub(crate) fn reference(&self) -> ImageRef {
        ImageRef {
            media_type: self.0.media_type.to_owned(),
            sha256: self.0.sha256.clone(),
            size: self.0.bytes.len() as u64,
            data: None,
        }
    }

    pub(crate) fn to_base64(&self) -> String {
        STANDARD.encode(&self.0.bytes)
    }

    /// Checks the limits on all of a turn's images together.
    pub(crate) fn check_turn<'a>(images: impl Iterator<Item = &'a Image>) -> Result<()> {
        let (count, bytes) =
            images.fold((0, 0), |(count, bytes), image| (count + 1, bytes + image.0.bytes.len()));
        if count > MAX_PER_TURN {
            let message =
                format!("the turn has {count} images; send at most {MAX_PER_TURN} at a time");
            return Err(Error::new(ErrorKind::ImagesTooMany, message));
        }
        if bytes > MAX_BYTES_PER_TURN {
            let message = format!(
                "the turn's images have {bytes} bytes together; send at most {} MiB at a time",
                MAX_BYTES_PER_TURN / MIB
            );
            return Err(Error::new(ErrorKind::ImagesTooLarge, message));
        }
        Ok(())
    }

    fn require(self, declared: Option<&str>) -> Result<Self> {
        match declared {
            Some(declared) if declared != self.media_type() => Err(invalid(format!(
                "the image is declared as {declared} but is {}; correct the type, or use image/*",
                self.media_type()
            ))),
            _ => Ok(self),
        }
    }
}

impl fmt::Debug for Image {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Image")
            .field("media_type", &self.0.media_type)
            .field("size", &self.0.bytes.len())
            .field("sha256", &self.0.sha256)
            .finish()
    }
}

fn detect(bytes: &[u8]) -> Result<&'static str> {
    match bytes {
        [] => Err(invalid("the image is empty; pass the content of an image file")),
        [0x89, b'P', b'N', b'G', b'\r', b'\n', 0x1a, b'\n', ..] => Ok(PNG),
        [0xff, 0xd8, 0xff, ..] => Ok(JPEG),
        [b'G', b'I', b'F', b'8', b'7' | b'9', b'a', ..] => Ok(GIF),
        [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => Ok(WEBP),
        _ => Err(unsupported("the image's content")),
    }
}

/// `None` means that any type will do.
fn declared_type(declared: &str) -> Result<Option<&'static str>> {
    let essence = declared.split(';').next().unwrap_or_default().trim();
    let essence = essence.chars().take(64).collect::<String>().to_ascii_lowercase();
    match essence.as_str() {
        "" | "image/*" => Ok(None),
        "image/jpg" => Ok(Some(JPEG)),
        other => match [PNG, JPEG, GIF, WEBP].into_iter().find(|known| *known == other) {
            None => Err(unsupported(&format!("the declared type {other:?}"))),
            known => Ok(known),
        },
    }
}

fn check_size(bytes: u64) -> Result<()> {
    if bytes <= MAX_BYTES as u64 {
        return Ok(());
    }
    let message = format!("the image has {bytes} bytes; scale it down to {} MiB", MAX_BYTES / MIB);
    Err(Error::new(ErrorKind::ImageTooLarge, message))
}

fn read_file(path: &Path) -> Result<Vec<u8>> {
    let unreadable = |error: std::io::Error| {
        invalid(format!("can't read the image {path:?}: {error}; check the path"))
            .with_source(error)
    };
    // Asked before opening, because opening a FIFO waits for a writer.
    let metadata = fs::metadata(path).map_err(unreadable)?;
    if !metadata.is_file() {
        return Err(invalid(format!("{path:?} is not a regular file; name an image file")));
    }
    check_size(metadata.len()).map_err(|error| in_file(path, &error))?;
    let mut bytes = Vec::new();
    // The file may have grown since.
    fs::File::open(path)
        .and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes))
        .map_err(unreadable)?;
    Ok(bytes)
}

fn decode(text: &str) -> Result<Vec<u8>> {
    let symbols = || text.chars().filter(|c| !c.is_whitespace());
    check_size(symbols().filter(|&c| c != '=').count() as u64 * 3 / 4)?;
    // Padding was not counted, and an endless run of it must not be copied.
    let standard = symbols().take(2 * MAX_BYTES).map(|c| match c {
        '-' => '+',
        '_' => '/',
        other => other,
    });
    ANY_PADDING.decode(standard.collect::<String>()).map_err(|error| {
        invalid("the image is not valid base64; check that it was copied whole").with_source(error)
    })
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

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::ImageInvalid, message)
}

fn unsupported(what: &str) -> Error {
    let message = format!("{what} is not PNG, JPEG, GIF or WebP; convert it to one of those");
    Error::new(ErrorKind::ImageUnsupportedType, message)
}

#[cfg(test)]
mod tests;
