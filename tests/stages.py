"""The stages and passes that the manual names."""

STAGES = ("ttir", "optimized", "linalg", "fused", "schedule", "vector", "llvm", "asm", "torch")
CARD_STAGES = ("ttir", "optimized", "hoisted", "unplanned", "ttnn", "python", "simulated", "torch")
#: From TTIR to the CPU's loops, in order.
PASSES = ("unroll-mesh", "simplify", "fold-constants", "recognise", "decompose", "ttir-to-linalg", "fuse")
PASSES += ("hoist-invariants", "const-eval", "choose-schedules", "apply-schedule", "bufferize")
