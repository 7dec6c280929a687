//! The end-to-end tests that need nothing outside the repository. One binary links faster than many.

mod artifact;
mod bench;
mod checkpoints;
mod codecs;
mod commands;
mod exactness;
mod fuzz;
mod golden;
mod gpu_commands;
mod graphs;
mod hub;
mod kernels;
mod operation;
mod outputs;
mod published;
mod quality;
mod qwen27b;
mod requests;
mod reuse;
mod rules;
mod server;
mod snapshots;
mod text;
mod tools;
