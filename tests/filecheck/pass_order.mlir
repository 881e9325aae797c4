// RUN: not tilewright opt %s --ttir-to-linalg 2>&1 | filecheck %s --check-prefixes=CHECK,EARLY
// RUN: not tilewright opt %s --decompose --ttir-to-linalg --simplify 2>&1 | filecheck %s --check-prefixes=CHECK,LATE
// RUN: tilewright opt %s --decompose --ttir-to-linalg | not tilewright opt --bufferize 2>&1 | filecheck %s --check-prefixes=CHECK,PIPED

// EARLY: pass_order.mlir:10:3: error: the pass ttir-to-linalg does not take ttir.softmax
// LATE: error: the pass simplify does not take linalg.
// PIPED: <stdin>:{{\d+:\d+}}: error: the pass bufferize does not take linalg.
// CHECK: hint: it needs {{.*}} lists the passes in order
func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
  %0 = "ttir.softmax"(%x) <{dimension = 0 : si32}> : (tensor<8xf32>) -> tensor<8xf32>
  return %0 : tensor<8xf32>
}
