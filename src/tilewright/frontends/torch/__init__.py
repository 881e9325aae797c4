"""The PyTorch front end: it traces a model on fake tensors, and builds TTIR from the recorded ATen ops."""
