//! Tools for testing a backend, or a program that uses one.

pub mod conformance;
pub mod pattern;
mod ranks;
pub mod rig;
pub mod sim;
pub mod stream;
pub mod wire;

pub use ranks::open_ranks;
