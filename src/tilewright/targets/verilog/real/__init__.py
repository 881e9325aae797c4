"""A model as formulas of real numbers, and then with a format for each value."""
