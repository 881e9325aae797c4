"""Netlists of CIRCT's hw, comb and seq ops, and the three texts that they print as."""
