//! JSON as Python's `json` module writes it.

use std::borrow::Cow;

use serde::de::DeserializeOwned;

/// Python writes non-finite floats as these bare tokens, which JSON does not allow.
const NON_FINITE_TOKENS: [&str; 3] = ["NaN", "Infinity", "-Infinity"];

/// Parses `text`. A non-finite float becomes a string, so it is an error only where a number is
/// required.
pub fn parse<T: DeserializeOwned>(text: &str) -> serde_json::Result<T> {
    serde_json::from_str(&quote_non_finite(text.trim_start_matches('\u{feff}')))
}

fn quote_non_finite(text: &str) -> Cow<'_, str> {
    let bytes = text.as_bytes();
    let mut output = String::new();
    let mut copied_end = 0;
    let mut index = 0;
    let mut is_in_string = false;
    while index < bytes.len() {
        match bytes[index] {
            b'"' => is_in_string = !is_in_string,
            b'\\' => index += 1,
            b'N' | b'I' | b'-' if !is_in_string => {
                let is_next = |token: &&str| bytes[index..].starts_with(token.as_bytes());
                if let Some(token) = NON_FINITE_TOKENS.into_iter().find(is_next) {
                    output.extend([&text[copied_end..index], "\"", token, "\""]);
                    copied_end = index + token.len();
                    index = copied_end - 1;
                }
            }
            _ => {}
        }
        index += 1;
    }
    if copied_end == 0 { text.into() } else { (output + &text[copied_end..]).into() }
}

#[test]
fn non_finite_tokens_are_quoted_only_outside_strings() {
    let text = r#"{"a\"NaN": [NaN, -Infinity, -1, "é NaN\\", Infinity]}"#;
    let expected = serde_json::json!({"a\"NaN": ["NaN", "-Infinity", -1, "é NaN\\", "Infinity"]});
    assert_eq!(parse::<serde_json::Value>(text).unwrap(), expected);
}
