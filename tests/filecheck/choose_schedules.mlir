// RUN: tilewright opt %s --split-input-file --ttir-to-linalg --fuse --choose-schedules | filecheck %s

// The sizes depend on the CPU.
// CHECK-LABEL: @product
// CHECK: schedule.sequence @contract
// CHECK: schedule.knob name = "rows"
// CHECK: schedule.constraint holds = "rows * vectors + vectors + 1 <= {{\d+}}"
// CHECK: schedule.parallelize
// CHECK: schedule.pack stage = 0, width = "vectors * {{\d+}}"
// CHECK: schedule.vectorize
// CHECK: schedule.unroll stage = 0, dim = 0, factor = "rows"
!t = tensor<256x256xf32>
func.func @product(%a: !t, %b: !t) -> !t {
  %0 = "ttir.matmul"(%a, %b) : (!t, !t) -> !t
  return %0 : !t
}

// -----

// A procedure is loops already.
// CHECK-LABEL: @scan
// CHECK-NOT: schedule.sequence
func.func @scan(%x: tensor<4xf32>) -> tensor<4xf32> {
  %0 = "ttir.cumsum"(%x) <{dim = 0 : i64}> : (tensor<4xf32>) -> tensor<4xf32>
  return %0 : tensor<4xf32>
}
