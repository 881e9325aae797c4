schedule.sequence @contract_1 attributes {fingerprint = "1da7236a855e774a", extents = "24x72 / 40"} {
  schedule.knob name = "vectors", value = 3, choices = [1, 2, 3, 4, 5, 6]
  schedule.knob name = "rows", value = 3, choices = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16]
  schedule.constraint holds = "rows * vectors + vectors + 1 <= 32", because = "the sums, one row of a panel and one factor must fit in 32 vector registers"
  schedule.knob name = "block", value = 24, choices = [4, 8, 12, 24]
  schedule.knob name = "panels", value = 1, choices = [1, 2, 3, 6]
  schedule.constraint holds = "ceildiv(block, rows) * rows * vectors * panels * 4 * 4 <= 524288", because = "a task's sums must fit in half of L2"
  schedule.tile dim = 0, size = "ceildiv(block, rows) * rows"
  schedule.tile dim = 1, size = "vectors * panels * 4"
  schedule.knob name = "columns_first", value = 0, choices = [0, 1]
  schedule.interchange order = "[0 + columns_first, 1 - columns_first]"
  schedule.parallelize loops = 2
  schedule.pack stage = 0, width = "vectors * 4"
  schedule.tile stage = 0, dim = 1, size = "vectors * 4"
  schedule.knob name = "depth_0", value = 40, choices = [16, 20, 40]
  schedule.constraint holds = "depth_0 * vectors * 16 <= 262144", because = "two stretches of a panel must leave half of L2"
  schedule.tile stage = 0, dim = 2, size = "depth_0"
  schedule.vectorize stage = 0, dim = 1, width = 4
  schedule.unroll stage = 0, dim = 1, factor = "vectors"
  schedule.unroll stage = 0, dim = 0, factor = "rows"
  schedule.knob name = "unroll_0", value = 2, choices = [1, 2, 4]
  schedule.constraint holds = "depth_0 % unroll_0 == 0", because = "a remainder would need a second copy of the register tile"
  schedule.unroll stage = 0, dim = 2, factor = "unroll_0"
  schedule.knob name = "prefetch_right_0", value = 0, choices = [0, 1]
  schedule.knob name = "prefetch_later_0", value = 0, choices = [0, 1]
  schedule.prefetch stage = 0, right = "prefetch_right_0", later = "prefetch_later_0"
  schedule.flush_denormals
}
