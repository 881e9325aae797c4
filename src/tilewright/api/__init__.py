"""What users call: programs, steps of training, generators, and the back end of ``torch.compile``."""
