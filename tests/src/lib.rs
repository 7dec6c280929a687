//! What the end-to-end tests share.

pub mod api;
pub mod binaries;
pub mod crowds;
pub mod drafting;
pub mod emulated;
pub mod engines;
pub mod experts;
pub mod fixtures;
pub mod forests;
pub mod histories;
pub mod hub;
pub mod mock;
pub mod models;
pub mod mutation;
pub mod outputs;
pub mod properties;
pub mod random;
pub mod reciter;
pub mod regions;
pub mod runners;
pub mod schemas;
pub mod sockets;
pub mod tensors;
pub mod vision;

pub use eitri_goldens::compare;
