"""Plans L1: the order of a program's ops, and the place of each tensor."""
