//! What an artifact holds and what its steps cost, as data, as text and as a web page.

mod diagram;
mod layout;
pub mod page;
mod report;
pub mod text;

pub use report::Report;
