"""What the GPU targets share: the pipeline as far as blocks, the launch plan, and the runtime that replays it."""
