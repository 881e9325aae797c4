"""The learned policy: what it sees of a program, its network, and the schedules that it proposes."""
