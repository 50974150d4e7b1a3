//! The conformance suite and the simulator.
