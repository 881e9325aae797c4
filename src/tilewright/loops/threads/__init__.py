"""From blocks to threads: which thread holds which element, shared memory, barriers and matrix instructions."""
