"""Text generation: a compiled step of a language model, and the loop around it."""
