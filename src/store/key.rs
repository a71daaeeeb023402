//! Keys: what users give, and how the table stores and finds them.

use std::any::TypeId;
use std::borrow::{Borrow, Cow};
use std::hash::{BuildHasher, Hash, Hasher};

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
        hasher.write(self.bytes());
    }
}

pub(crate) struct TextProbe<'a>(Cow<'a, [u8]>);

impl<'a> TextProbe<'a> {
    /// The probe for a key of a type that [`Text::stands_for`].
    #[inline(always)]
    pub(crate) fn new<K, Q: Lookup<K> + ?Sized>(key: &'a Q) -> Self {
        match bytes_of(key) {
            Some(bytes) => Self(Cow::Borrowed(bytes)),
            None => Self(Cow::Owned(owned_bytes(&key.to_key()))),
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

impl Probe<Text> for TextProbe<'_> {
    #[inline(always)]
    fn hash(&self, hasher: &RandomState) -> u64 {
        let mut hasher = hasher.build_hasher();
        hasher.write(&self.0);
        hasher.finish()
    }

    #[inline(always)]
    fn matches(&self, stored: &Text) -> bool {
        *self.0 == *stored.bytes()
    }

    fn to_stored(&self) -> Text {
        let Some(&len) = SHORT_LENS.get(self.0.len()) else {
            return Text::Long(Arc::from(&*self.0));
        };
        let mut bytes = [0; INLINE_BYTES];
        bytes[..self.0.len()].copy_from_slice(&self.0);
        Text::Short(len, bytes)
    }
}
