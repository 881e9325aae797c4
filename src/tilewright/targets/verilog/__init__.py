"""Hardware: from nests to real formulas, number formats, logic and SystemVerilog."""
