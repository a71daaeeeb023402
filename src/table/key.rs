//! Keys: what users give, and the two forms in which the table stores them.
//!
//! Addresses and short strings are stored as a few words, which saves a second cache miss on each
//! lookup and any allocation. Each number of words has shards of its own, so an IPv4 address does
//! not pay for the room that an IPv6 one needs. Every other key is stored as it is.

use std::any::{Any, TypeId};
use std::borrow::{Borrow, Cow};
use std::hash::{BuildHasher, Hash, Hasher};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ahash::RandomState;
use arrayvec::ArrayVec;

use crate::raw::cast::cast;
use crate::sync::Arc;

/// A type that a [`KeyedLimiter`](crate::KeyedLimiter) can be keyed by. Implemented for all such.
///
/// An `IpAddr`, and a `String`, `Vec<u8>`, `Box<str>` or `Arc<str>` of up to 71 bytes, is copied
/// into the table itself. Any other key is stored as it is, and cloned when its shard is rebuilt.
///
/// A key's `Hash`, `Eq` and `Clone` may run under its shard's lock, so they must not call the same
/// limiter. Its `Drop` may. If one of them panics, no tokens are lost: the panic is caught if it
/// comes from clean-up, and otherwise ends the call before anything is taken from that key.
/// Dropping a permit or a waiter has to find its key, so a panic there leaves its place taken.
pub trait Key: Hash + Eq + Clone + Send + Sync + 'static {}

impl<K: Hash + Eq + Clone + Send + Sync + 'static> Key for K {}

/// A form in which a key `K` can be looked up: `K` itself, or what it borrows as, such as `str`
/// for `String`. Implemented for all such.
pub trait Lookup<K>: Hash + Eq {
    /// Whether this is `key`.
    fn is(&self, key: &K) -> bool;

    /// The key to store.
    fn to_key(&self) -> K;
}

impl<K, Q> Lookup<K> for Q
where
    K: Borrow<Q>,
    Q: Hash + Eq + ToOwned<Owned: Into<K>> + ?Sized,
{
    #[inline(always)]
    fn is(&self, key: &K) -> bool {
        key.borrow() == self
    }

    fn to_key(&self) -> K {
        self.to_owned().into()
    }
}

/// The most words that a key is stored as.
pub(super) const MAX_KEY_WORDS: usize = 9;
/// The numbers of words that keys are stored as. 0 stands for a key as it is.
pub(super) const KEY_SIZES: [usize; 6] = [0, 1, 2, 3, 5, MAX_KEY_WORDS];

pub(super) type KeyWords = ArrayVec<u64, MAX_KEY_WORDS>;

/// Decided at compile time.
#[inline(always)]
fn is<K: 'static, T: 'static>() -> bool {
    TypeId::of::<K>() == TypeId::of::<T>()
}

#[inline(always)]
pub(super) fn is_text<K: 'static>() -> bool {
    is::<K, String>() || is::<K, Vec<u8>>() || is::<K, Box<str>>() || is::<K, Arc<str>>()
}

/// Whether `K` is one of the standard library's types that the table can store as words.
#[inline(always)]
pub(crate) fn is_well_known<K: 'static>() -> bool {
    is_text::<K>() || is::<K, IpAddr>()
}

/// Calls `then` with the words that `key` is stored as: none, if it is stored as it is. Each length
/// has a call of its own, so that `then` is compiled for a fixed number of words.
#[inline(always)]
pub(super) fn with_words<K: Key, Q: Lookup<K> + ?Sized, R>(
    key: &Q,
    then: impl FnOnce(&[u64]) -> R,
) -> R {
    if is::<K, IpAddr>() {
        let address = cast::<IpAddr, Q>(key).map_or_else(|| convert(key.to_key()), |&ip| ip);
        return match address {
            IpAddr::V4(address) => then(&[u32::from_ne_bytes(address.octets()).into()]),
            IpAddr::V6(address) => {
                let bits = u128::from_ne_bytes(address.octets());
                then(&[bits as u64, (bits >> 64) as u64])
            }
        };
    }
    if !is_well_known::<K>() {
        return then(&[]);
    }
    let bytes = match bytes_of(key) {
        Some(bytes) => Cow::Borrowed(bytes),
        // A borrowed form of the user's own can be read only through its owned key.
        None => Cow::Owned(bytes_of(&key.to_key()).unwrap_or_default().to_vec()),
    };
    match bytes.len() {
        0..8 => then(&[short_text(&bytes)]),
        8..16 => then(&text::<2>(&bytes)),
        16..24 => then(&text::<3>(&bytes)),
        24..40 => then(&text::<5>(&bytes)),
        40..72 => then(&text::<MAX_KEY_WORDS>(&bytes)),
        _ => then(&[]),
    }
}

#[inline(always)]
fn bytes_of<Q: ?Sized>(key: &Q) -> Option<&[u8]> {
    macro_rules! try_as {
        ($($type:ty => $bytes:ident),*) => {$(
            if let Some(key) = cast::<$type, Q>(key) {
                return Some(key.$bytes());
            }
        )*};
    }
    try_as!(str => as_bytes, String => as_bytes, [u8] => as_ref, Vec<u8> => as_slice);
    try_as!(Box<str> => as_bytes, Arc<str> => as_bytes);
    None
}

/// How many times a key that is stored as it is counts towards the cap: text once for each 256 bytes.
#[inline]
pub(super) fn weight<K: Key>(key: Option<&K>) -> usize {
    let text = key.and_then(bytes_of).filter(|_| is_text::<K>());
    text.map_or(1, |text| text.len().div_ceil(256).max(1))
}

/// Up to seven bytes, with their number in the top byte.
#[inline(always)]
fn short_text(bytes: &[u8]) -> u64 {
    let len = bytes.len();
    let text = match (bytes.first_chunk(), bytes.last_chunk()) {
        (Some(&first), Some(&last)) => {
            let (first, last) = (u32::from_le_bytes(first), u32::from_le_bytes(last));
            u64::from(first) | u64::from(last) << (8 * (len - 4))
        }
        _ => (bytes.iter().rev()).fold(0, |text, &byte| text << 8 | u64::from(byte)),
    };
    text | (len as u64) << 56
}

/// 8 to `8 * N - 1` bytes, read with no branch. Words past the end repeat the last eight bytes. The
/// last word has the last seven, and their number in its top byte.
#[inline(always)]
fn text<const N: usize>(bytes: &[u8]) -> [u64; N] {
    let last = bytes.len() - 8;
    let read = |at: usize| {
        bytes[at..]
            .first_chunk()
            .map_or(0, |&word| u64::from_le_bytes(word))
    };
    let mut words = [0; N];
    for (index, word) in words.iter_mut().enumerate() {
        *word = read(last.min(8 * index));
    }
    words[N - 1] = read(last) >> 8 | (bytes.len() as u64) << 56;
    words
}

/// The key that [`with_words`] gave these words for.
pub(super) fn from_words<K: Key>(words: &[u64]) -> K {
    if is::<K, IpAddr>() {
        return convert(match *words {
            [low, high] => {
                let bits = u128::from(high) << 64 | u128::from(low);
                IpAddr::V6(Ipv6Addr::from(bits.to_ne_bytes()))
            }
            _ => IpAddr::V4(Ipv4Addr::from((words[0] as u32).to_ne_bytes())),
        });
    }
    let last = words[words.len() - 1].to_le_bytes();
    let len = usize::from(last[7]);
    let mut bytes = vec![0; len];
    for (index, word) in words[..words.len() - 1].iter().enumerate() {
        bytes[(len - 8).min(8 * index)..][..8].copy_from_slice(&word.to_le_bytes());
    }
    bytes[len.saturating_sub(7)..].copy_from_slice(&last[..len.min(7)]);
    if is::<K, Vec<u8>>() {
        return convert(bytes);
    }
    let text = String::from_utf8(bytes).expect("these were the bytes of a string");
    match () {
        () if is::<K, String>() => convert(text),
        () if is::<K, Box<str>>() => convert(text.into_boxed_str()),
        () => convert(Arc::<str>::from(text)),
    }
}

/// `value`, whose type is known to be `T`.
fn convert<T: 'static>(value: impl Any) -> T {
    let value: &mut dyn Any = &mut Some(value);
    let value = value.downcast_mut().and_then(Option::take);
    value.expect("the types were compared")
}

/// The hash of a key that has these `words`.
///
/// It is not `hash_one`, which ahash specialises by type: a key and its borrowed form could differ.
#[inline(always)]
pub(super) fn hash(hasher: &RandomState, words: &[u64], key: Option<&(impl Hash + ?Sized)>) -> u64 {
    let mut hasher = hasher.build_hasher();
    let (pairs, odd) = words.as_chunks();
    for &[low, high] in pairs {
        hasher.write_u128(u128::from(high) << 64 | u128::from(low));
    }
    odd.iter().for_each(|&word| hasher.write_u64(word));
    if let (Some(key), []) = (key, words) {
        key.hash(&mut hasher);
    }
    hasher.finish()
}

/// `a == b`, with no call to `memcmp`.
#[inline(always)]
pub(super) fn same_words(a: &[u64], b: &[u64]) -> bool {
    a.len() == b.len() && (0..a.len()).fold(0, |differ, at| differ | (a[at] ^ b[at])) == 0
}

#[cfg(test)]
mod tests {
    use super::*;

    fn round_trip<K: Key + std::fmt::Debug>(key: K) -> usize {
        with_words::<K, K, _>(&key, |words| {
            assert!(KEY_SIZES.contains(&words.len()));
            assert!(words.is_empty() || from_words::<K>(words) == key, "{key:?}");
            words.len()
        })
    }

    #[test]
    fn every_key_comes_back_from_its_words() {
        for len in 0..80 {
            let text: String = (0..len).map(|at| char::from(b'!' + at)).collect();
            assert_eq!(round_trip(text.clone()) == 0, len > 71);
            round_trip(Arc::<str>::from(&*text));
            round_trip(Box::<str>::from(&*text));
            round_trip(vec![0u8; len.into()]);
            round_trip(vec![255u8; len.into()]);
        }
        for (address, words) in [
            ("192.0.2.1", 1),
            ("::ffff:192.0.2.1", 2),
            ("2001:db8::1", 2),
        ] {
            assert_eq!(round_trip(address.parse::<IpAddr>().unwrap()), words);
        }
    }
}
