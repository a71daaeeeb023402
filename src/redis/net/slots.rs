//! A cluster's slots: which one a key has, and which nodes serve each.

use std::ops::RangeInclusive;

use redis::Value;

use super::node::Address;

/// The slot of a key whose hash tag is empty or missing: its CRC-16 (XMODEM), modulo 16,384.
pub(super) fn slot_of(key: &[u8]) -> u16 {
    let step = |crc: u16, &byte: &u8| {
        let mut mixed = (crc >> 8) ^ u16::from(byte);
        mixed ^= mixed >> 4;
        (crc << 8) ^ (mixed << 12) ^ (mixed << 5) ^ mixed
    };
    key.iter().fold(0, step) % 16_384
}

/// A node, as `CLUSTER SLOTS` lists it.
pub(super) struct Node {
    /// As redirections give it. The host is empty if it is that of the node which answered.
    pub(super) address: Address,
    pub(super) hostname: Option<String>,
}

pub(super) struct SlotRange {
    pub(super) slots: RangeInclusive<u16>,
    /// The primary, and then its replicas.
    pub(super) nodes: Vec<Node>,
}

/// The ranges in a reply to `CLUSTER SLOTS`.
pub(super) fn ranges(reply: &Value) -> Vec<SlotRange> {
    let text = |value: &Value| redis::from_redis_value_ref::<String>(value).ok();
    let number = |value: &Value| redis::from_redis_value_ref::<u16>(value).ok();
    let node = |node: &Value| {
        let fields = node.as_sequence()?;
        let host = text(fields.first()?).unwrap_or_default();
        let port = number(fields.get(1)?)?;
        let mut details = fields
            .get(3)
            .and_then(Value::as_map_iter)
            .into_iter()
            .flatten();
        let hostname = details.find(|(name, _)| text(name).is_some_and(|name| name == "hostname"));
        Some(Node {
            address: Address { host, port },
            hostname: hostname
                .and_then(|(_, name)| text(name))
                .filter(|name| !name.is_empty()),
        })
    };
    let range = |range: &Value| {
        let [first, last, nodes @ ..] = range.as_sequence()? else {
            return None;
        };
        let nodes: Vec<_> = nodes.iter().map(node).collect::<Option<_>>()?;
        let slots = number(first)?..=number(last)?;
        (!nodes.is_empty()).then_some(SlotRange { slots, nodes })
    };
    reply
        .as_sequence()
        .into_iter()
        .flatten()
        .filter_map(range)
        .collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_checksum_is_xmodem() {
        assert_eq!(super::slot_of(b"123456789"), 0x31c3);
    }
}
