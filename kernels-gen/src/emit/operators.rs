//! Rust's operators on kernel values, with Rust numbers as constants.

use std::ops;

use inkwell::values::InstructionOpcode as Opcode;

use super::value::{Floating, Integer};
use super::{Float, Operand, Value, built};

macro_rules! operators {
    ($kind:ident: $($trait:ident $method:ident $opcode:ident),*) => {$(
        impl<'k, T: Operand<'k, $kind>> ops::$trait<T> for Value<'k, $kind> {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                let (a, b) = self.pair(other);
                self.k.wrap(built(self.k.builder.build_binop(Opcode::$opcode, a.raw, b.raw, "")))
            }
        }
    )*};
}

operators!(Floating: Add add FAdd, Sub sub FSub, Mul mul FMul, Div div FDiv);
// Division and shifts treat their operands as unsigned.
operators!(Integer: Add add Add, Sub sub Sub, Mul mul Mul, Div div UDiv, Rem rem URem,
    BitAnd bitand And, BitOr bitor Or, BitXor bitxor Xor, Shl shl Shl, Shr shr LShr);

impl ops::Neg for Float<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self * -1.0
    }
}
