//! Pictures for a turn, checked before anything is recorded or sent.

#[cfg(fuzzing)]
pub(crate) mod fuzz;
mod loader;

use std::{fmt, path::Path, sync::Arc};

use base64::{Engine, engine::general_purpose::STANDARD};
pub use loader::ImageLoader;

use crate::types::{
    error::{Error, ErrorKind, Result},
    limits::Limits,
    message::ImageRef,
};

const PNG: &str = "image/png";
const JPEG: &str = "image/jpeg";
const GIF: &str = "image/gif";
const WEBP: &str = "image/webp";

/// A PNG, JPEG, GIF or WebP picture. Clones share its bytes.
///
/// The type is told from the first bytes, never from a name. URLs are never fetched. The
/// constructors take up to 5 MiB; an [`ImageLoader`] can have another limit.
///
/// ```
/// # use letta_agent::{Conversation, Image, Input};
/// # async fn example(chat: Conversation) -> letta_agent::Result<()> {
/// let photo = Image::from_file("damage.jpg").await?;
/// chat.send(Input::image(photo).with_text("Is this covered?")).await?;
/// # Ok(()) }
/// ```
///
/// # Errors
///
/// Every constructor can fail with:
///
/// - [`ImageTooLarge`](ErrorKind::ImageTooLarge), if the picture is over the limit.
/// - [`ImageUnsupportedType`](ErrorKind::ImageUnsupportedType), if it is of another type.
/// - [`ImageInvalid`](ErrorKind::ImageInvalid), if it is empty.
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
        ImageLoader::default().bytes(bytes)
    }

    /// Reads a regular file. One that is too large is refused unread.
    ///
    /// # Errors
    ///
    /// - [`ImageInvalid`](ErrorKind::ImageInvalid), if it can't be read or isn't a regular file.
    /// - [`ImageRemoteUrl`](ErrorKind::ImageRemoteUrl), if the path is a URL.
    pub async fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        ImageLoader::default().file(path).await
    }

    /// Decodes base64, or a `data:` URL. White space, missing padding and the URL-safe alphabet
    /// are all fine.
    ///
    /// # Errors
    ///
    /// - [`ImageInvalid`](ErrorKind::ImageInvalid), if the text is neither base64 nor a valid
    ///   `data:` URL.
    /// - [`ImageRemoteUrl`](ErrorKind::ImageRemoteUrl), if it is another kind of URL.
    pub fn from_base64(text: &str) -> Result<Self> {
        ImageLoader::default().base64(text)
    }

    /// Decodes a `data:image/png;base64,...` URL. The type that it declares must be the true one.
    ///
    /// # Errors
    ///
    /// - [`ImageInvalid`](ErrorKind::ImageInvalid), if it isn't a base64 `data:` URL, or declares
    ///   the wrong type.
    /// - [`ImageRemoteUrl`](ErrorKind::ImageRemoteUrl), if it is another kind of URL.
    pub fn from_data_url(url: &str) -> Result<Self> {
        ImageLoader::default().data_url(url)
    }

    /// Checks a declared type against the true one.
    ///
    /// Case and parameters are ignored, `image/jpg` means JPEG, and `image/*` or nothing fits all.
    pub(crate) fn check_type(self, declared: &str) -> Result<Self> {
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
    pub(crate) fn check_turn<'a>(
        images: impl Iterator<Item = &'a Image>,
        limits: &Limits,
    ) -> Result<()> {
        let (count, bytes) =
            images.fold((0, 0), |(count, bytes), image| (count + 1, bytes + image.0.bytes.len()));
        if count > limits.images {
            let message =
                format!("the turn has {count} images; send at most {} at a time", limits.images);
            return Err(Error::new(ErrorKind::ImagesTooMany, message));
        }
        if bytes > limits.image_bytes {
            let message = format!(
                "the turn's images have {bytes} bytes together; send at most {} at a time",
                describe_size(limits.image_bytes)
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

fn describe_size(bytes: usize) -> String {
    const MIB: usize = 1 << 20;
    if bytes.is_multiple_of(MIB) {
        format!("{} MiB", bytes / MIB)
    } else {
        format!("{bytes} bytes")
    }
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

/// Serialises an image whole, as base64. Reading it back checks its type again, but not its size,
/// which was checked against the host's own limit when it was accepted.
pub(crate) mod as_base64 {
    use serde::{Deserialize, Deserializer, Serializer, de::Error};

    use super::{Image, ImageLoader};

    pub(crate) fn serialize<S: Serializer>(image: &Image, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(&image.to_base64())
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Image, D::Error> {
        let text = String::deserialize(from)?;
        ImageLoader::new(text.len()).base64(&text).map_err(D::Error::custom)
    }
}
