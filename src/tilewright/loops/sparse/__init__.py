"""The sparsifier: it turns a dense formula over sparse tensors into loops that visit only their entries."""
