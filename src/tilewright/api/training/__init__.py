"""A whole iteration of training as one program."""
