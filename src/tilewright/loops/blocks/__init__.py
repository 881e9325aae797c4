"""From nests to the block dialect: all that the GPU targets share."""
