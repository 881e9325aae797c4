"""The structure around the operators: datapaths, state machines, memories and ports."""
