// RUN: tilewright opt %s --split-input-file --ttir-to-linalg --fuse --hoist-invariants | filecheck %s

// CHECK-LABEL: @out_of_two_loops
// CHECK-NOT: func.func
// CHECK: func.call @pack
// CHECK: func.call @loop
// CHECK-NOT: func.call @pack
!t = tensor<1x64xf32>
!n = tensor<i32>
func.func @out_of_two_loops(%x: !t, %w: tensor<64x64xf32>, %zero: !n, %one: !n, %count: !n) -> !t {
  %outer:2 = stablehlo.while(%i = %zero, %a = %x) : !n, !t cond {
    %more = stablehlo.compare LT, %i, %count : (!n, !n) -> tensor<i1>
    stablehlo.return %more : tensor<i1>
  } do {
    %inner:2 = stablehlo.while(%j = %zero, %b = %a) : !n, !t cond {
      %more = stablehlo.compare LT, %j, %i : (!n, !n) -> tensor<i1>
      stablehlo.return %more : tensor<i1>
    } do {
      %product = "ttir.matmul"(%b, %w) : (!t, tensor<64x64xf32>) -> !t
      %next = stablehlo.add %j, %one : !n
      stablehlo.return %next, %product : !n, !t
    }
    %next = stablehlo.add %i, %one : !n
    stablehlo.return %next, %inner#1 : !n, !t
  }
  return %outer#1 : !t
}

// -----

// The loop may not run at all, so a lookup that may fail stays in it.
// CHECK-LABEL: @may_fail
// CHECK-NOT: func.call @map
// CHECK: func.call @loop
!t = tensor<1x64xf32>
!n = tensor<i32>
func.func @may_fail(%x: !t, %table: tensor<9x64xf32>, %row: tensor<1xi32>, %zero: !n, %one: !n, %count: !n) -> !t {
  %loop:2 = stablehlo.while(%i = %zero, %a = %x) : !n, !t cond {
    %more = stablehlo.compare LT, %i, %count : (!n, !n) -> tensor<i1>
    stablehlo.return %more : tensor<i1>
  } do {
    %found = "ttir.embedding"(%row, %table) : (tensor<1xi32>, tensor<9x64xf32>) -> !t
    %sum = stablehlo.add %a, %found : !t
    %next = stablehlo.add %i, %one : !n
    stablehlo.return %next, %sum : !n, !t
  }
  return %loop#1 : !t
}
