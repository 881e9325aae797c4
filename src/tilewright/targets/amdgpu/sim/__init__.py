"""A simulator of waves, in which each load ends as late as its waits allow."""
