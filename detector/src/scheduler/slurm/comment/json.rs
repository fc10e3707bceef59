//! Requests in a comment that is JSON, as portals and workflow managers write it.

use detector_client::policy::Key;
use detector_client::policy::pattern::quote;
use serde_json::Value;

use super::{Asked, NAME, assigned, keeping_patterns, request_in_text};

/// `None` if the comment is not a JSON object.
pub fn request_in(comment: &str) -> Option<Asked> {
    let object = serde_json::from_str(comment).ok().filter(Value::is_object)?;
    Some(search(&object).unwrap_or(Asked::Nothing))
}

/// The parser limits the depth.
fn search(value: &Value) -> Option<Asked> {
    match value {
        Value::Object(members) => match members.iter().find(|(name, _)| name.eq_ignore_ascii_case(NAME)) {
            Some((_, value)) => Some(request(value)),
            None => members.values().find_map(search),
        },
        Value::Array(items) => items.iter().find_map(search),
        // The bare name is a request only as a whole comment. Here it is the value of someone else's field.
        Value::String(text) if !text.trim().eq_ignore_ascii_case(NAME) => request_in_text(text),
        _ => None,
    }
}

fn request(value: &Value) -> Asked {
    let understood = match value {
        Value::Null => Some(Asked::Nothing),
        Value::Bool(false) => Some(Asked::Off),
        Value::Bool(true) => Some(Asked::Policy(String::new())),
        Value::String(text) => keeping_patterns(text, |text| assigned("", text)),
        Value::Object(members) => {
            let setting = |(name, value): (&String, &Value)| {
                let is_pattern = Key::named(name).is_some_and(Key::is_pattern);
                format!("{name}={}", if is_pattern { quote(&as_text(value)) } else { as_text(value) })
            };
            let settings: Vec<_> = members.iter().map(setting).collect();
            Some(Asked::Policy(settings.join(",")))
        }
        Value::Number(_) | Value::Array(_) => None,
    };
    understood.unwrap_or_else(|| Asked::Policy(format!("{NAME}={value}")))
}

fn as_text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(as_text).collect::<Vec<_>>().join(":"),
        other => other.to_string(),
    }
}
