use std::fs;

use proptest::prelude::*;

use super::*;
use crate::types::ids::sha256_hex;

const MIB: usize = 1 << 20;
const MAX_BYTES: usize = 5 * MIB;

const SIGNATURES: [(&[u8], &str); 5] = [
    (b"\x89PNG\r\n\x1a\n", PNG),
    (b"\xff\xd8\xff\xe0", JPEG),
    (b"GIF87a", GIF),
    (b"GIF89a", GIF),
    (b"RIFF\0\0\0\0WEBP", WEBP),
];

fn png(size: usize) -> Vec<u8> {
    let mut bytes = SIGNATURES[0].0.to_vec();
    bytes.resize(size, 0xfb);
    bytes
}

fn code<T: fmt::Debug>(result: Result<T>) -> &'static str {
    result.unwrap_err().kind().code()
}

#[test]
fn other_content_is_refused() {
    for bytes in [&b"<svg/>"[..], b"RIFF\0\0\0\0WAVE", b"\x89PN", b"%PDF-1.7"] {
        assert_eq!(code(Image::from_bytes(bytes)), "image_unsupported_type");
    }
    assert_eq!(code(Image::from_bytes([])), "image_invalid");
    for text in ["", "not base64!", "A", "data:image/png;base64", "data:image/png,%89PNG"] {
        assert_eq!(code(Image::from_base64(text)), "image_invalid", "{text}");
    }
    assert_eq!(code(Image::from_data_url(&STANDARD.encode(png(9)))), "image_invalid");
}

#[test]
fn a_declared_type_must_match() {
    let jpeg = Image::from_bytes(SIGNATURES[1].0).unwrap();
    for declared in ["image/jpeg", "IMAGE/JPG", " image/jpeg ; q=1", "image/*", ""] {
        assert_eq!(jpeg.clone().check_type(declared).unwrap(), jpeg);
    }
    assert_eq!(code(jpeg.clone().check_type("image/png")), "image_invalid");
    assert_eq!(code(jpeg.clone().check_type("image/svg+xml")), "image_unsupported_type");
    let url = format!("data:image/gif;base64,{}", jpeg.to_base64());
    assert_eq!(code(Image::from_data_url(&url)), "image_invalid");
}

#[tokio::test]
async fn urls_are_refused_and_not_quoted() {
    for url in ["https://example.invalid/a.png?sig=secret", " HTTP://example.invalid", "file:///a"]
    {
        for result in
            [Image::from_base64(url), Image::from_data_url(url), Image::from_file(url).await]
        {
            let error = result.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::ImageRemoteUrl, "{url}");
            assert!(!error.to_string().contains("secret"));
        }
    }
}

#[test]
fn limits_are_exact() {
    let largest = Image::from_bytes(png(MAX_BYTES)).unwrap();
    assert_eq!(Image::from_base64(&largest.to_base64()).unwrap(), largest);
    assert_eq!(code(Image::from_bytes(png(MAX_BYTES + 1))), "image_too_large");
    // Not base64 at all, so only a check before decoding gives this code.
    assert_eq!(code(Image::from_base64(&"!".repeat(7 * MIB))), "image_too_large");

    let small = Image::from_bytes(png(9)).unwrap();
    let check =
        |images: &[&Image], limits: &Limits| Image::check_turn(images.iter().copied(), limits);
    let usual = Limits::default();
    check(&[&small; 4], &usual).unwrap();
    assert_eq!(code(check(&[&small; 5], &usual)), "images_too_many");
    check(&[&largest; 2], &usual).unwrap();
    assert_eq!(code(check(&[&largest, &largest, &small], &usual)), "images_too_large");

    let larger = ImageLoader::new(6 * MIB).base64(&STANDARD.encode(png(6 * MIB))).unwrap();
    check(&[&larger; 5], &usual.max_images(5).max_total_image_bytes(30 * MIB)).unwrap();
    assert_eq!(code(ImageLoader::new(8).base64(&small.to_base64())), "image_too_large");
}

#[tokio::test]
async fn only_small_regular_files_are_read() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("misnamed.jpg");
    assert_eq!(code(Image::from_file(&path).await), "image_invalid");
    fs::write(&path, png(20)).unwrap();
    assert_eq!(Image::from_file(&path).await.unwrap().media_type(), PNG);
    fs::File::create(&path).unwrap().set_len(1 << 30).unwrap();
    let error = Image::from_file(&path).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ImageTooLarge);
    assert!(
        error.to_string().contains("misnamed.jpg\": the image has 1073741824 bytes"),
        "{error}"
    );
    assert_eq!(code(Image::from_file(dir.path()).await), "image_invalid");
}

#[cfg(unix)]
#[tokio::test]
async fn a_fifo_is_refused_without_waiting() {
    let dir = tempfile::tempdir().unwrap();
    let fifo = dir.path().join("pipe.png");
    assert!(std::process::Command::new("mkfifo").arg(&fifo).status().unwrap().success());
    assert_eq!(code(Image::from_file(&fifo).await), "image_invalid");
}

#[test]
fn references_and_debug_hold_no_bytes() {
    let image = Image::from_bytes(png(5000)).unwrap();
    let sha256 = sha256_hex(png(5000));
    assert_eq!(
        image.reference(),
        ImageRef { media_type: PNG.into(), sha256, size: 5000, data: None }
    );
    assert!(format!("{image:?}").len() < 200);
}

proptest! {
    #![proptest_config(crate::types::seeded::config())]

    #[test]
    fn every_spelling_gives_the_same_image(
        (signature, media_type) in prop::sample::select(&SIGNATURES[..]),
        body in prop::collection::vec(any::<u8>(), 0..90),
        gap in "[ \t\r\n]{1,2}",
        width in 1..80usize,
    ) {
        let image = Image::from_bytes([signature, &body].concat()).unwrap();
        prop_assert_eq!(image.media_type(), media_type);
        let plain = image.to_base64();
        let lines: Vec<_> = plain.as_bytes().chunks(width).map(String::from_utf8_lossy).collect();
        let wrapped = lines.join(&gap);
        let url = format!("\u{feff} DATA:{};name=a;Base64,{wrapped}\n", media_type.to_uppercase());
        prop_assert_eq!(&Image::from_data_url(&url).unwrap(), &image);
        let url_safe = plain.replace('+', "-").replace('/', "_").replace('=', "");
        for text in [plain, wrapped, url, url_safe] {
            prop_assert_eq!(&Image::from_base64(&text).unwrap(), &image);
        }
    }

    #[test]
    fn any_text_is_an_image_or_an_image_error(text in "(data:|dat|image/png|;base64|,|R0lGODlh|\\PC){0,12}") {
        for result in [Image::from_base64(&text), Image::from_data_url(&text)] {
            match result {
                Ok(image) => prop_assert_eq!(image.media_type(), GIF),
                Err(error) => prop_assert!(error.kind().code().starts_with("image_")),
            }
        }
    }
}
