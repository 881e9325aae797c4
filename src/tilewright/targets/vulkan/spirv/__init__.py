"""The `spirv` dialect, its binary form, and the joining of its modules."""
