"""Compiling as a reinforcement-learning problem. Importing this registers ``tilewright/Compile-v0``."""

from tilewright.errors import needing

with needing("learn", "tilewright.learn"):
    import gymnasium

gymnasium.register("tilewright/Compile-v0", "tilewright.learn.environment:CompileEnv")
