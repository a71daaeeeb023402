//! Telling at compile time whether a borrowed key is of some well-known type.

use std::any::TypeId;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use crate::client_key::{ClientKey, KeyRef};
use crate::sync::Arc;

/// A type with no lifetime in it.
///
/// # Safety
/// No other type differs from it only by lifetimes.
pub(crate) unsafe trait Plain: 'static {}

macro_rules! plain {
    ($($type:ty),*) => {$(
        // SAFETY: it has no lifetime in it.
        unsafe impl Plain for $type {}
    )*};
}
plain!(
    u8, u16, u32, u64, u128, usize, i8, i16, i32, i64, i128, isize
);
plain!(
    IpAddr,
    Ipv4Addr,
    Ipv6Addr,
    str,
    String,
    Box<str>,
    Arc<str>,
    [u8],
    Vec<u8>,
    ClientKey
);

/// `value`, if it is a `T`. Unlike `Any`, this works on unsized and borrowing types.
#[inline]
pub(crate) fn cast<T: Plain + ?Sized, Q: ?Sized>(value: &Q) -> Option<&T> {
    // SAFETY: the types are the same but for lifetimes, and `T` has none.
    (typeid::of::<Q>() == TypeId::of::<T>()).then(|| unsafe { std::mem::transmute_copy(&value) })
}

/// `value`, if it is a [`ClientKey`] or the borrowed form of one.
#[inline(always)]
pub(crate) fn cast_client<'a, Q: ?Sized>(value: &'a Q) -> Option<KeyRef<'a>> {
    if typeid::of::<Q>() != typeid::of::<KeyRef<'a>>() {
        return cast::<ClientKey, Q>(value).map(ClientKey::borrowed);
    }
    // SAFETY: `Q` is a `KeyRef` of some lifetime. That outlives `'a`, for which `value` is borrowed,
    // and a `KeyRef` holds only shared references, so it is valid for any shorter one.
    Some(*unsafe { std::mem::transmute_copy::<&Q, &KeyRef<'a>>(&value) })
}
