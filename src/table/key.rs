//! Keys: what users give, and the two forms in which the table stores them.
//!
//! Integers, addresses and short strings are stored as a few words. That saves a second cache miss
//! and any allocation, and lets a new key take an idle one's place.
//! Each number of words has shards of its own, so an IPv4 address does
//! not pay for the room that an IPv6 one needs. Every other key is stored as it is.

use std::any::{Any, TypeId};
use std::borrow::{Borrow, Cow};
use std::hash::{BuildHasher, Hash, Hasher};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ahash::RandomState;
use arrayvec::ArrayVec;

use crate::client_key::{Address, ClientKey};
use crate::raw::cast::{Plain, cast, cast_client};
use crate::raw::slot::Rest;
use crate::sync::{Arc, AtomicU64, Relaxed};

/// A type that a [`KeyedLimiter`](crate::KeyedLimiter) can be keyed by. Implemented for all such.
///
/// An integer, an IP address, a [`ClientKey`] that is an address, and a `String`, `Vec<u8>`, `Box<str>` or `Arc<str>` of up to 71 bytes, is copied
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
///
/// A limiter that is keyed by `&'static str` takes `&"name"`, since a `&str` may not last.
///
/// ```
/// let routes = penstock::KeyedLimiter::<&'static str>::new("5/s".parse()?)?;
/// assert!(routes.try_acquire(&"login", 1).is_ok());
/// # Ok::<(), penstock::Error>(())
/// ```
#[diagnostic::on_unimplemented(
    message = "this limiter's keys are `{K}`, which cannot be made from a `{Self}`",
    label = "pass a `&{K}`, or a reference to what that borrows as",
    note = "a `KeyedLimiter<&'static str>` takes `&\"name\"`; a `KeyedLimiter<String>` takes any `&str`"
)]
pub trait Lookup<K>: Hash + Eq {
    /// Whether this is `key`.
    fn is(&self, key: &K) -> bool;

    /// The key to store.
    fn to_key(&self) -> K;
}

#[diagnostic::do_not_recommend]
impl<K, Q> Lookup<K> for Q
where
    K: Borrow<Q>,
    Q: Hash + Eq + ToOwned<Owned: Into<K>> + ?Sized,
{
    #[inline]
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
#[inline]
fn is<K: 'static, T: 'static>() -> bool {
    TypeId::of::<K>() == TypeId::of::<T>()
}

#[inline]
pub(super) fn is_text<K: 'static>() -> bool {
    is::<K, String>() || is::<K, Vec<u8>>() || is::<K, Box<str>>() || is::<K, Arc<str>>()
}

/// Calls a macro with the types that are a number of up to 128 bits.
macro_rules! each_number {
    ($then:ident) => {
        $then!(
            u8, u16, u32, u64, u128, usize, i8, i16, i32, i64, i128, isize, Ipv4Addr, Ipv6Addr
        )
    };
}

/// Such a type's bytes, as the low bytes of a number.
trait Number {
    fn bits(self) -> u128;
    fn from_low_bits(bits: u128) -> Self;
}

macro_rules! number {
    ($($type:ty: $to_bytes:ident, $from_bytes:ident);*) => {$(
        impl Number for $type {
            #[inline]
            fn bits(self) -> u128 {
                let mut bytes = [0; 16];
                bytes[..size_of::<Self>()].copy_from_slice(&self.$to_bytes());
                u128::from_le_bytes(bytes)
            }

            fn from_low_bits(bits: u128) -> Self {
                let low: [u8; size_of::<Self>()] = std::array::from_fn(|at| bits.to_le_bytes()[at]);
                Self::$from_bytes(low)
            }
        }
    )*};
    ($($type:ty),*) => { number!($($type: to_le_bytes, from_le_bytes);*); };
}
number!(
    u8, u16, u32, u64, u128, usize, i8, i16, i32, i64, i128, isize
);
number!(Ipv4Addr: octets, from; Ipv6Addr: octets, from);

#[inline(always)]
fn with_number<N: Number, R>(number: N, then: impl FnOnce(&[u64]) -> R) -> R {
    let bits = number.bits();
    then(&[bits as u64, (bits >> 64) as u64][..size_of::<N>().div_ceil(8)])
}

/// Whether `K` is one of the standard library's types that the table can store as words.
#[cfg(feature = "snapshot")]
pub(crate) fn is_well_known<K: 'static>() -> bool {
    macro_rules! any {
        ($($type:ty),*) => { $(is::<K, $type>())||* };
    }
    is_text::<K>() || is::<K, IpAddr>() || each_number!(any)
}

/// Calls `then` with the words that `key` is stored as: none, if it is stored as it is. Each length
/// has a call of its own, so that `then` is compiled for a fixed number of words.
#[inline(always)]
pub(super) fn with_words<K: Key, Q: Lookup<K> + ?Sized, R>(
    key: &Q,
    then: impl FnOnce(&[u64]) -> R,
) -> R {
    macro_rules! numbers {
        ($($type:ty),*) => {$(
            if is::<K, $type>() {
                return with_number(copy::<K, Q, $type>(key), then);
            }
        )*};
    }
    each_number!(numbers);
    if is::<K, IpAddr>() {
        return match copy::<K, Q, IpAddr>(key) {
            IpAddr::V4(address) => with_number(address, then),
            IpAddr::V6(address) => with_number(address, then),
        };
    } else if is::<K, ClientKey>() {
        let address = match cast_client(key) {
            Some(client) => client.plain_address(),
            None => convert::<ClientKey>(key.to_key())
                .borrowed()
                .plain_address(),
        };
        return match address {
            Some(address) if address.is_ipv4() => then(&[address.bits() as u64]),
            Some(address) => with_number(address.bits(), then),
            None => then(&[]),
        };
    } else if !is_text::<K>() {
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

/// `key`, which stands for a `K` that is known to be a `T`.
#[inline]
fn copy<K: Key, Q: Lookup<K> + ?Sized, T: Plain + Copy>(key: &Q) -> T {
    cast::<T, Q>(key).map_or_else(|| convert(key.to_key()), |&key| key)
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
    let bits = (words.iter().rev()).fold(0, |bits, &word| bits << 64 | u128::from(word));
    macro_rules! numbers {
        ($($type:ty),*) => {$(
            if is::<K, $type>() {
                return convert(<$type>::from_low_bits(bits));
            }
        )*};
    }
    each_number!(numbers);
    if is::<K, IpAddr>() {
        return convert(match words.len() {
            1 => IpAddr::V4(Number::from_low_bits(bits)),
            _ => IpAddr::V6(Number::from_low_bits(bits)),
        });
    }
    if is::<K, ClientKey>() {
        return convert(ClientKey::of_plain_address(Address::from_bits(bits)));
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

/// Calls `then` with a copy of the words of a key that stays as it is meanwhile.
#[inline(always)]
pub(super) fn with_stored<R>(stored: &[AtomicU64], then: impl FnOnce(&[u64]) -> R) -> R {
    // Whatever keeps the key as it is has ordered the writes to it.
    match stored {
        [word] => then(&[word.load(Relaxed)]),
        _ => {
            let mut words = [0; MAX_KEY_WORDS];
            stored.read(&mut words);
            then(&words[..stored.len()])
        }
    }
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
        assert_eq!(
            [
                round_trip(-5i8),
                round_trip(u64::MAX),
                round_trip(i128::MIN + 7)
            ],
            [1, 1, 2]
        );
        assert_eq!(
            [
                round_trip(Ipv4Addr::LOCALHOST),
                round_trip(Ipv6Addr::LOCALHOST)
            ],
            [1, 2]
        );
        for (address, words) in [
            ("192.0.2.1", 1),
            ("::ffff:192.0.2.1", 2),
            ("2001:db8::1", 2),
        ] {
            assert_eq!(round_trip(address.parse::<IpAddr>().unwrap()), words);
        }
        let client = |address: &str| ClientKey::from(address.parse::<IpAddr>().unwrap());
        for (key, words) in [
            (client("192.0.2.1"), 1),
            (client("2001:db8::1"), 2),
            (client("::1"), 2),
            (client("192.0.2.1").scoped("a"), 0),
            ("192.0.2.1".into(), 0),
        ] {
            assert_eq!(
                with_words::<ClientKey, _, _>(&key.borrowed(), <[_]>::len),
                words
            );
            assert_eq!(round_trip(key), words);
        }
    }
}
