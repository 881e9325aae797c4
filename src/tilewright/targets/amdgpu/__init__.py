"""AMD's GPUs, as assembly that our own passes schedule and allocate."""
