// RUN: tilewright opt %s --unroll-scans | filecheck %s

// A running sum of two steps.
// CHECK-NOT: scf.while
// CHECK-COUNT-2: ttir.add
// CHECK-NOT: ttir.scatter
// CHECK: ttir.concat
!n = tensor<i64>
!all = tensor<2x1x1x1xf32>
!row = tensor<1x1x1x1xf32>
!h = tensor<1x1x1xf32>
!at = tensor<1x1x1x1xi64>
module attributes {tilewright.verbatim} {
  func.func @main(%xs: !all, %blank: !all, %start: !h) -> !all {
    %zero = "ttir.full"() <{shape = array<i32>, fill_value = 0 : i32}> : () -> !n
    %loop:3 = scf.while (%i = %zero, %ys = %blank, %h = %start) : (!n, !all, !h) -> (!n, !all, !h) {
      %length = "ttir.full"() <{shape = array<i32>, fill_value = 2 : i32}> : () -> !n
      %more = "ttir.lt"(%i, %length) : (!n, !n) -> tensor<i1>
      %holds = tensor.extract %more[] : tensor<i1>
      scf.condition(%holds) %i, %ys, %h : !n, !all, !h
    } do {
    ^bb0(%i: !n, %ys: !all, %h: !h):
      %at = "ttir.reshape"(%i) <{shape = [1 : i32, 1 : i32, 1 : i32, 1 : i32]}> : (!n) -> !at
      %row = "ttir.gather"(%xs, %at) <{dim = 0 : i32}> : (!all, !at) -> !row
      %x = "ttir.reshape"(%row) <{shape = [1 : i32, 1 : i32, 1 : i32]}> : (!row) -> !h
      %sum = "ttir.add"(%x, %h) : (!h, !h) -> !h
      %y = "ttir.reshape"(%sum) <{shape = [1 : i32, 1 : i32, 1 : i32, 1 : i32]}> : (!h) -> !row
      %written = "ttir.scatter"(%ys, %at, %y) <{dim = 0 : i32, scatter_reduce_type = #ttcore.reduce_type<invalid>}> : (!all, !at, !row) -> !all
      %one = "ttir.full"() <{shape = array<i32>, fill_value = 1 : i32}> : () -> !n
      %next = "ttir.add"(%i, %one) : (!n, !n) -> !n
      scf.yield %next, %written, %sum : !n, !all, !h
    } attributes {tilewright.scan = 0 : i64}
    return %loop#1 : !all
  }
}
