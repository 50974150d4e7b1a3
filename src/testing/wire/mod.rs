//! What must hold of the decoders for any input. The property tests and fuzz targets share these.

#[cfg(test)]
mod tests;

use crate::address::{Address, Contact};
use crate::codec::Reader;
use crate::protocol::wire::{Answer, Ask, Header, Message};

/// The messages of a packet that are whole and known.
#[derive(Debug, PartialEq)]
enum Decoded<'a> {
    Asks(Header<'a>, Vec<Ask>),
    Answers(Header<'a>, Vec<Answer<'a>>),
}

impl<'a> Decoded<'a> {
    /// Also gives the number of bytes that were left over.
    fn new(packet: &'a [u8]) -> Option<(Self, usize)> {
        let mut reader = Reader(packet);
        let header = Header::decode(&mut reader)?;
        let mut left = reader.0.len();
        let mut messages = |decode: &mut dyn FnMut(&mut Reader<'a>) -> Option<()>| {
            while decode(&mut reader).is_some() {
                assert!(reader.0.len() < left, "a message took no bytes");
                left = reader.0.len();
            }
        };
        let decoded = if let Header::Ask { .. } = header {
            let mut asks = Vec::new();
            messages(&mut |reader| Ask::decode(reader).map(|ask| asks.push(ask)));
            Self::Asks(header, asks)
        } else {
            let mut answers = Vec::new();
            messages(&mut |reader| Answer::decode(reader).map(|answer| answers.push(answer)));
            Self::Answers(header, answers)
        };
        Some((decoded, left))
    }

    fn encode(&self) -> Vec<u8> {
        let (Self::Asks(header, _) | Self::Answers(header, _)) = self;
        let mut packet = header.encode();
        match self {
            Self::Asks(_, asks) => asks.iter().for_each(|ask| ask.encode(&mut packet)),
            Self::Answers(_, all) => all.iter().for_each(|answer| answer.encode(&mut packet)),
        }
        packet
    }
}

/// An owner trusts the pieces of a pack to lie within their extent.
fn check_pieces(ask: &Ask) {
    if let Ask::Pack(pack) = ask
        && let Some(pieces) = pack.pieces.to_pieces()
    {
        for range in pieces.ranges(0..pieces.len).take(100) {
            assert!(pieces.extent.start <= range.start && range.end <= pieces.extent.end);
        }
    }
}

/// Panics unless what `packet` decodes to is no larger than it, and survives a round trip.
pub fn check_packet(packet: &[u8]) {
    if let Some((decoded, left)) = Decoded::new(packet) {
        if let Decoded::Asks(_, asks) = &decoded {
            asks.iter().for_each(check_pieces);
        }
        let again = decoded.encode();
        assert!(again.len() <= packet.len() - left, "{decoded:?} grew");
        assert_eq!(Decoded::new(&again), Some((decoded, 0)));
    }
}

/// Panics unless `bytes`, as text and as the body of an address, is refused or survives a round
/// trip.
pub fn check_address(bytes: &[u8]) {
    // Without a right checksum, hardly any input would reach the decoder behind it.
    let sealed = Address::from_bytes([bytes, &crc32fast::hash(bytes).to_le_bytes()].concat());
    let parsed = String::from_utf8_lossy(bytes).parse().ok();
    for address in [Address::from_bytes(bytes), sealed].into_iter().chain(parsed) {
        if let Ok(contact) = Contact::decode(&address) {
            assert!(Contact::decode(&contact.encode()).is_ok_and(|again| again == contact));
            assert_eq!(address.to_string().parse::<Address>().ok(), Some(address));
        }
    }
}

/// The messages of a packet, for a trace.
pub(super) fn describe(packet: &[u8]) -> String {
    let brief = |message: &dyn std::fmt::Debug| format!("{message:?}").chars().take(200).collect();
    let messages: Vec<String> = match Decoded::new(packet) {
        Some((Decoded::Asks(_, asks), _)) => asks.iter().map(|it| brief(it)).collect(),
        Some((Decoded::Answers(_, answers), _)) => answers.iter().map(|it| brief(it)).collect(),
        None => vec![format!("{} stray bytes", packet.len())],
    };
    messages.join(" + ")
}
