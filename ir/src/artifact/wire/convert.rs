//! Converts between a frozen type and its live twin, in both directions, while they have the same shape.
//!
//! Once a live type changes, its line in a version's module stops compiling, and a conversion that is
//! written by hand takes its place.

use crate::{Real, Type};

/// `Into` cannot be implemented for `Vec` and `Option` of our types, so this stands in for it.
pub trait Convert<T> {
    fn convert(self) -> T;
}

macro_rules! unchanged {
    ($($ty:ty),*) => {$(
        impl Convert<$ty> for $ty {
            fn convert(self) -> $ty {
                self
            }
        }
    )*};
}

unchanged!(bool, i32, u32, usize, f32, String, [f32; 3], Real, Type);

impl<A: Convert<B>, B> Convert<Option<B>> for Option<A> {
    fn convert(self) -> Option<B> {
        self.map(A::convert)
    }
}

impl<A: Convert<B>, B> Convert<Vec<B>> for Vec<A> {
    fn convert(self) -> Vec<B> {
        self.into_iter().map(A::convert).collect()
    }
}

impl<A: Convert<C>, B: Convert<D>, C, D> Convert<(C, D)> for (A, B) {
    fn convert(self) -> (C, D) {
        (self.0.convert(), self.1.convert())
    }
}

/// `twins!(struct Span { offset, len })` converts between `Span` and `live::Span`, field by field.
/// For an enum, each variant is listed as its pattern.
macro_rules! twins {
    ($kind:ident $name:ident $members:tt) => {
        twins!($kind $name => live::$name, $members);
        twins!($kind live::$name => $name, $members);
    };
    (struct $from:ty => $to:ty, { $($field:ident),* $(,)? }) => {
        impl Convert<$to> for $from {
            fn convert(self) -> $to {
                type To = $to;
                let Self { $($field),* } = self;
                To { $($field: $field.convert()),* }
            }
        }
    };
    (enum $from:ty => $to:ty, { $($variant:ident $(($value:ident))? $({ $($field:ident),* })?),* $(,)? }) => {
        impl Convert<$to> for $from {
            fn convert(self) -> $to {
                type To = $to;
                match self {$(
                    Self::$variant $(($value))? $({ $($field),* })?
                        => To::$variant $(($value.convert()))? $({ $($field: $field.convert()),* })?,
                )*}
            }
        }
    };
}

pub(super) use twins;
