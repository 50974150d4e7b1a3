"""The cases of benches/tensors."""
