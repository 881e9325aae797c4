"""Measures where a program's time goes, and searches for faster schedules."""
