//! Conversions between live types and wire types.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use serde_bytes::ByteBuf;

/// A live type that is stored as `W`.
pub trait ToWire<W> {
    /// The stored form.
    fn to_wire(&self) -> W;
}

/// A live type that a stored `W` can become. The result is as untrusted as the file.
pub trait FromWire<W> {
    /// The live form.
    fn from_wire(wire: W) -> Self;
}

/// Implements [`ToWire`] and [`FromWire`] for live types that have the same fields and variants as
/// their wire types. All must be listed, and each is converted in turn.
///
/// ```
/// use relog_recording::wire::{ToWire, v1};
///
/// struct Table {
///     limit: u32,
///     base: relog_cpu::VirtAddr,
/// }
///
/// relog_recording::mirror! {
///     struct Table = v1::Table { base, limit }
/// }
///
/// let stored: v1::Table = Table { limit: 7, base: relog_cpu::VirtAddr(8) }.to_wire();
/// assert_eq!((stored.base, stored.limit), (8, 7));
/// ```
#[macro_export]
macro_rules! mirror {
    ($($kind:ident $live:ident $(<$life:lifetime>)? = $($wire:ident)::+ { $($body:tt)* })*) => {$(
        impl<$($life)?> $crate::wire::ToWire<$($wire)::+<$($life)?>> for $live<$($life)?> {
            #[inline]
            fn to_wire(&self) -> $($wire)::+<$($life)?> {
                use $($wire)::+ as Wire;
                $crate::mirror!(@$kind self, Self => Wire, $crate::wire::ToWire::to_wire, $($body)*)
            }
        }

        impl<$($life)?> $crate::wire::FromWire<$($wire)::+<$($life)?>> for $live<$($life)?> {
            #[inline]
            fn from_wire(wire: $($wire)::+<$($life)?>) -> Self {
                use $($wire)::+ as Wire;
                $crate::mirror!(@$kind wire, Wire => Self, $crate::wire::FromWire::from_wire, $($body)*)
            }
        }
    )*};
    (@struct $value:expr, $from:ident => $to:ident, $convert:path, $($field:ident),* $(,)?) => {{
        let $from { $($field),* } = $value;
        $to { $($field: $convert($field)),* }
    }};
    (@enum $value:expr, $from:ident => $to:ident, $convert:path,
        $($variant:ident $(($($item:ident),*))? $({ $($field:ident),* })?),* $(,)?
    ) => {
        match $value {$(
            $from::$variant $(($($item),*))? $({ $($field),* })? => {
                $to::$variant $(($($convert($item)),*))? $({ $($field: $convert($field)),* })?
            }
        )*}
    };
}

/// Like [`mirror!`], for live types of one unnamed field, which are stored as that field is.
#[macro_export]
macro_rules! mirror_newtypes {
    ($($live:ident = $wire:ty),* $(,)?) => {$(
        impl $crate::wire::ToWire<$wire> for $live {
            #[inline]
            fn to_wire(&self) -> $wire {
                let Self(inner) = self;
                $crate::wire::ToWire::to_wire(inner)
            }
        }

        impl $crate::wire::FromWire<$wire> for $live {
            #[inline]
            fn from_wire(wire: $wire) -> Self {
                Self($crate::wire::FromWire::from_wire(wire))
            }
        }
    )*};
}

/// Types that are stored as they are.
macro_rules! unchanged {
    ($($plain:ty),*) => {$(
        impl<'a> ToWire<$plain> for $plain {
            #[inline]
            fn to_wire(&self) -> Self {
                Clone::clone(self)
            }
        }

        impl<'a> FromWire<$plain> for $plain {
            #[inline]
            fn from_wire(wire: Self) -> Self {
                wire
            }
        }
    )*};
}

unchanged!(bool, u8, u16, u32, u64, u128, i32, i64, String, Range<u64>, &'a [u8]);

impl ToWire<ByteBuf> for Vec<u8> {
    fn to_wire(&self) -> ByteBuf {
        ByteBuf::from(self.clone())
    }
}

impl FromWire<ByteBuf> for Vec<u8> {
    #[inline]
    fn from_wire(wire: ByteBuf) -> Self {
        wire.into_vec()
    }
}

impl<W, L: ToWire<W>> ToWire<Vec<W>> for Vec<L> {
    fn to_wire(&self) -> Vec<W> {
        self.iter().map(L::to_wire).collect()
    }
}

impl<W, L: FromWire<W>> FromWire<Vec<W>> for Vec<L> {
    fn from_wire(wire: Vec<W>) -> Self {
        wire.into_iter().map(L::from_wire).collect()
    }
}

impl<W, L: ToWire<W>> ToWire<Vec<W>> for VecDeque<L> {
    fn to_wire(&self) -> Vec<W> {
        self.iter().map(L::to_wire).collect()
    }
}

impl<W, L: FromWire<W>> FromWire<Vec<W>> for VecDeque<L> {
    fn from_wire(wire: Vec<W>) -> Self {
        wire.into_iter().map(L::from_wire).collect()
    }
}

impl<W, L: ToWire<W>> ToWire<BTreeMap<u8, W>> for BTreeMap<u8, L> {
    fn to_wire(&self) -> BTreeMap<u8, W> {
        self.iter().map(|(&key, value)| (key, value.to_wire())).collect()
    }
}

impl<W, L: FromWire<W>> FromWire<BTreeMap<u8, W>> for BTreeMap<u8, L> {
    fn from_wire(wire: BTreeMap<u8, W>) -> Self {
        wire.into_iter().map(|(key, value)| (key, L::from_wire(value))).collect()
    }
}

impl<W, L: ToWire<W>, const N: usize> ToWire<[W; N]> for [L; N] {
    fn to_wire(&self) -> [W; N] {
        self.each_ref().map(L::to_wire)
    }
}

impl<W, L: FromWire<W>, const N: usize> FromWire<[W; N]> for [L; N] {
    fn from_wire(wire: [W; N]) -> Self {
        wire.map(L::from_wire)
    }
}

impl<W, L: ToWire<W>> ToWire<Option<W>> for Option<L> {
    fn to_wire(&self) -> Option<W> {
        self.as_ref().map(L::to_wire)
    }
}

impl<W, L: FromWire<W>> FromWire<Option<W>> for Option<L> {
    fn from_wire(wire: Option<W>) -> Self {
        wire.map(L::from_wire)
    }
}

impl<W, L: ToWire<W>> ToWire<Box<W>> for Box<L> {
    fn to_wire(&self) -> Box<W> {
        Box::new(L::to_wire(self))
    }
}

impl<W, L: FromWire<W>> FromWire<Box<W>> for Box<L> {
    fn from_wire(wire: Box<W>) -> Self {
        Box::new(L::from_wire(*wire))
    }
}

impl<V, W, K: ToWire<V>, L: ToWire<W>> ToWire<(V, W)> for (K, L) {
    fn to_wire(&self) -> (V, W) {
        (self.0.to_wire(), self.1.to_wire())
    }
}

impl<V, W, K: FromWire<V>, L: FromWire<W>> FromWire<(V, W)> for (K, L) {
    fn from_wire((first, second): (V, W)) -> Self {
        (K::from_wire(first), L::from_wire(second))
    }
}
