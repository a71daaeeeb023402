//! Keys: what users give, and how the table stores and finds them.

use std::any::TypeId;
use std::borrow::{Borrow, Cow};
use std::hash::{BuildHasher, Hash, Hasher};
use std::marker::PhantomData;

use ahash::RandomState;
use castaway::cast;

use crate::sync::Arc;

/// A type that a [`KeyedLimiter`](crate::KeyedLimiter) can be keyed by. Implemented for all such.
///
/// Keys are cloned when their shard is rebuilt. `String` and `Vec<u8>` keys are instead
/// copied into the table itself, with no allocation up to 39 bytes.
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

/// A key being looked up in a table that stores `S`.
pub(crate) trait Probe<S> {
    /// The same as the stored key's.
    fn hash(&self, hasher: &RandomState) -> u64;
    fn matches(&self, stored: &S) -> bool;
    fn to_stored(&self) -> S;
}

/// The probe for keys that are stored as they are.
pub(crate) struct Borrowed<'a, Q: ?Sized>(pub(crate) &'a Q);

impl<K, Q: Lookup<K> + ?Sized> Probe<K> for Borrowed<'_, Q> {
    #[inline(always)]
    fn hash(&self, hasher: &RandomState) -> u64 {
        hash_of(hasher, self.0)
    }

    #[inline(always)]
    fn matches(&self, stored: &K) -> bool {
        self.0.is(stored)
    }

    fn to_stored(&self) -> K {
        self.0.to_key()
    }
}

/// Not `hash_one`, which ahash specialises by type: a key and its borrowed form could differ.
#[inline(always)]
#[allow(clippy::manual_hash_one)]
pub(super) fn hash_of(hasher: &RandomState, key: &(impl Hash + ?Sized)) -> u64 {
    let mut hasher = hasher.build_hasher();
    key.hash(&mut hasher);
    hasher.finish()
}

const INLINE_BYTES: usize = 39;

/// A string key. A short one sits in its slot, which saves a second cache miss on each lookup.
/// The size holds a UUID or any IPv6 address as text.
#[derive(Clone, PartialEq, Eq)]
pub(crate) enum Text {
    Short(ShortLen, [u8; INLINE_BYTES]),
    Long(Arc<[u8]>),
}

/// 0 to 39, as an enum, so that its spare values can tell [`Text`]'s variants apart in no space.
#[derive(Clone, Copy, PartialEq, Eq)]
#[rustfmt::skip]
pub(crate) enum ShortLen {
    L0, L1, L2, L3, L4, L5, L6, L7, L8, L9, L10, L11, L12, L13, L14, L15, L16, L17, L18, L19, L20,
    L21, L22, L23, L24, L25, L26, L27, L28, L29, L30, L31, L32, L33, L34, L35, L36, L37, L38, L39,
}

#[rustfmt::skip]
const SHORT_LENS: [ShortLen; INLINE_BYTES + 1] = { use ShortLen::*; [
    L0, L1, L2, L3, L4, L5, L6, L7, L8, L9, L10, L11, L12, L13, L14, L15, L16, L17, L18, L19, L20,
    L21, L22, L23, L24, L25, L26, L27, L28, L29, L30, L31, L32, L33, L34, L35, L36, L37, L38, L39,
]};

const _: () = assert!(size_of::<Text>() == INLINE_BYTES + 1);

impl Text {
    /// Whether keys of type `K` are stored as text. Decided at compile time.
    #[inline(always)]
    pub(crate) fn stands_for<K: 'static>() -> bool {
        let id = TypeId::of::<K>();
        id == TypeId::of::<String>() || id == TypeId::of::<Vec<u8>>()
    }

    #[inline(always)]
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Short(len, bytes) => &bytes[..*len as usize],
            Self::Long(bytes) => bytes,
        }
    }
}

impl Hash for Text {
    #[inline(always)]
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        hash_bytes(self.bytes(), hasher);
    }
}

/// The probe for a key of a type `K` that [`Text::stands_for`].
pub(crate) struct TextProbe<'a, K, Q: ?Sized>(&'a Q, PhantomData<K>);

impl<'a, K, Q: Lookup<K> + ?Sized> TextProbe<'a, K, Q> {
    #[inline(always)]
    pub(crate) fn new(key: &'a Q) -> Self {
        Self(key, PhantomData)
    }

    #[inline(always)]
    fn bytes(&self) -> Cow<'a, [u8]> {
        match bytes_of(self.0) {
            Some(bytes) => Cow::Borrowed(bytes),
            None => Cow::Owned(owned_bytes(&self.0.to_key())),
        }
    }
}

#[inline(always)]
fn bytes_of<Q: ?Sized>(key: &Q) -> Option<&[u8]> {
    macro_rules! try_as {
        ($($type:ty),*) => {$(
            if let Ok(key) = cast!(key, &$type) {
                return Some(key.as_ref());
            }
        )*};
    }
    try_as!(str, String, [u8], Vec<u8>);
    None
}

/// For a borrowed form of the user's own, which only its owned key can be read through.
fn owned_bytes<K>(key: &K) -> Vec<u8> {
    bytes_of(key)
        .expect("text keys are of the types that `bytes_of` reads")
        .to_vec()
}

impl<K, Q: Lookup<K> + ?Sized> Probe<Text> for TextProbe<'_, K, Q> {
    #[inline(always)]
    fn hash(&self, hasher: &RandomState) -> u64 {
        let mut hasher = hasher.build_hasher();
        hash_bytes(&self.bytes(), &mut hasher);
        hasher.finish()
    }

    #[inline(always)]
    fn matches(&self, stored: &Text) -> bool {
        let bytes = self.bytes();
        match stored {
            Text::Short(len, stored) => {
                *len as usize == bytes.len() && same_short(&bytes, &stored[..*len as usize])
            }
            Text::Long(stored) => *bytes == **stored,
        }
    }

    fn to_stored(&self) -> Text {
        let bytes = self.bytes();
        let Some(&len) = SHORT_LENS.get(bytes.len()) else {
            return Text::Long(Arc::from(&*bytes));
        };
        let mut stored = [0; INLINE_BYTES];
        stored[..bytes.len()].copy_from_slice(&bytes);
        Text::Short(len, stored)
    }
}

/// The first and the last `N` bytes, which may overlap.
#[inline(always)]
fn ends<const N: usize>(bytes: &[u8]) -> Option<([u8; N], [u8; N])> {
    Some((*bytes.first_chunk()?, *bytes.last_chunk()?))
}

/// Feeds a short key to the hasher as numbers, for which ahash makes no call.
#[inline(always)]
fn hash_bytes(bytes: &[u8], hasher: &mut impl Hasher) {
    match ends::<16>(bytes) {
        Some((first, last)) if bytes.len() <= INLINE_BYTES => {
            hasher.write_usize(bytes.len());
            hasher.write_u128(u128::from_ne_bytes(first));
            if let Some(middle) = bytes[16..].first_chunk().filter(|_| bytes.len() > 32) {
                hasher.write_u128(u128::from_ne_bytes(*middle));
            }
            hasher.write_u128(u128::from_ne_bytes(last));
        }
        _ => hasher.write(bytes),
    }
}

/// `a == b` for one length of at most 40 bytes, without a call to `memcmp`.
#[inline(always)]
fn same_short(a: &[u8], b: &[u8]) -> bool {
    match a.len() {
        33.. => ends::<16>(a) == ends(b) && a[16..24] == b[16..24],
        16.. => ends::<16>(a) == ends(b),
        8.. => ends::<8>(a) == ends(b),
        _ => a.iter().eq(b),
    }
}
