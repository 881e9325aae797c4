"""Passes between a function for one chip and a function that each chip of a mesh runs."""
