//! Error-compensating rounding (GPTQ, by Frantar et al.), in the form that needs no inverse.
//!
//! With H = XᵀX = LLᵀ, a row's error e costs |eL|². L is lower triangular, so the columns are
//! rounded from the last to the first, and each aims at cancelling what those after it left.
//!
//! This crate is internal to Eitri. It stands apart so that tests can afford to optimise it.

mod band;
mod block;
mod cholesky;
mod inputs;

pub use inputs::Inputs;
