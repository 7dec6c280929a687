//! Finds the image in a part of a message, in the shape of any protocol.

use eitri_chat::image::{ImageData, ImageFile};
use serde_json::Value;

use crate::fields::Field;

/// Where the image may lie in a part: for chat completions, for responses, for messages, and for the results of MCP's
/// tools and other libraries' parts.
const PLACES: [&str; 6] = ["/image_url/url", "/image_url", "/source/data", "/source/url", "/data", "/image"];

/// A part that has none of those fields refers to a file that was uploaded to another service.
pub fn of_part(part: &Field) -> ImageFile {
    match PLACES.into_iter().find_map(|place| part.value.pointer(place).and_then(Value::as_str)) {
        Some(text) => of_text(part, text),
        None => ImageFile { name: part.path.clone(), data: ImageData::Elsewhere },
    }
}

/// `text` is a data URL, base64, or else a link. The type that a data URL names is not trusted.
pub fn of_text(field: &Field, text: &str) -> ImageFile {
    let text = text.trim();
    let is_data_url = text.get(..5).is_some_and(|scheme| scheme.eq_ignore_ascii_case("data:"));
    // Base64 has slashes too, but of the four formats only JPEG starts with one.
    let is_absolute_path = text.starts_with('/') && !text.starts_with("/9j/");
    let data = match text.split_once(',') {
        Some((_, digits)) if is_data_url => ImageData::Base64(digits.into()),
        _ if text.contains([':', '.', '\\']) || is_absolute_path => ImageData::Elsewhere,
        _ => ImageData::Base64(text.into()),
    };
    ImageFile { name: field.path.clone(), data }
}
