//! What must hold of the decoders for any input. The property tests and fuzz targets share these.

use crate::codec::Reader;
use crate::protocol::wire::{Answer, Ask, Header};

/// The messages of a packet, for a trace.
pub(super) fn describe(packet: &[u8]) -> String {
    let mut reader = Reader(packet);
    let messages: Vec<_> = match Header::decode(&mut reader) {
        Some(Header::Ask { .. }) => {
            std::iter::from_fn(|| Ask::decode(&mut reader)).map(|it| format!("{it:?}")).collect()
        }
        Some(Header::Answer { .. }) => std::iter::from_fn(|| Answer::decode(&mut reader))
            .map(|it| format!("{it:?}").chars().take(200).collect())
            .collect(),
        None => vec![format!("{} stray bytes", packet.len())],
    };
    messages.join(" + ")
}
