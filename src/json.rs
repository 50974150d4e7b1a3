//! Writes JSON. Linking serde_json instead would add `PartialEq` impls that break users' type inference.

use std::fmt::{Display, Write};

use crate::key::Key;

pub(crate) fn text(text: impl Display) -> String {
    let mut out = String::from('"');
    for c in text.to_string().chars() {
        let _ = match c {
            '"' | '\\' | ..' ' => write!(out, "\\u{:04x}", u32::from(c)),
            _ => out.write_char(c),
        };
    }
    out + "\""
}

pub(crate) fn key(key: &Key) -> String {
    match key {
        Key::Int(number) => number.to_string(),
        Key::Name(name) => text(String::from_utf8_lossy(name)),
    }
}

pub(crate) fn or_null(value: Option<impl Display>) -> String {
    value.map_or("null".into(), |value| value.to_string())
}

pub(crate) fn list(items: impl Iterator<Item = String>) -> String {
    format!("[{}]", Vec::from_iter(items).join(","))
}

/// Each value prints as JSON.
pub(crate) fn object(fields: &[(&str, &dyn Display)]) -> String {
    let fields = fields.iter().map(|(name, value)| format!("\"{name}\":{value}"));
    format!("{{{}}}", Vec::from_iter(fields).join(","))
}
