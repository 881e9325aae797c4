"""Has real ttnn judge a program on its mock device, which validates and allocates but runs no kernel."""
