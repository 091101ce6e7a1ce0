//! Fuzzes the forms that a picture comes in.

use super::{Image, ImageLoader};
use crate::types::error::ErrorKind;

/// Takes a picture's bytes, its base64 or its data URL.
pub fn image(data: &[u8]) {
    let text = String::from_utf8_lossy(data);
    if let Ok(image) = Image::from_bytes(data) {
        assert_eq!(image.bytes(), data);
        check_round_trip(&image);
        let _ = image.check_type(text.lines().last().unwrap_or_default());
    }
    let read = Image::from_base64(&text);
    if let Ok(image) = Image::from_data_url(&text) {
        assert_eq!(read, Ok(image));
    }
    if let Ok(image) = read {
        check_round_trip(&image);
        let within = |limit| ImageLoader::new(limit).base64(&text).map_err(|error| error.kind());
        assert_eq!(within(image.bytes().len() - 1), Err(ErrorKind::ImageTooLarge));
        assert_eq!(within(image.bytes().len()), Ok(image));
    }
}

fn check_round_trip(image: &Image) {
    let url = format!("data:{};base64,{}", image.media_type(), image.to_base64());
    assert_eq!(Image::from_data_url(&url).as_ref(), Ok(image));
}
