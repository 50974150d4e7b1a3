"""Paired measurements of batch-transport and its peers. `benches/compare` runs them."""
