"""Generators of arithmetic operators, for any formats."""
