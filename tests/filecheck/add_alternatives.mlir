// RUN: tilewright opt %s --create-eclasses --add-alternatives=of=recognise | filecheck %s
// RUN: tilewright opt %s --create-eclasses --add-alternatives=of=recognise | tilewright opt --extract | filecheck %s --check-prefix=BEST
// RUN: not tilewright opt %s --create-eclasses --add-alternatives=of=fuse 2>&1 | filecheck %s --check-prefix=BAD

!t = tensor<64x512xf32>
!row = tensor<64x1xf32>
// CHECK: [[OLD:%\w+]] = "ttir.div"
// CHECK-NEXT: equivalence.class [[OLD]], [[NEW:%\w+]] :
// CHECK-NEXT: [[NEW]] = "ttir.softmax"

// BEST: func.func
// BEST-NEXT: "ttir.softmax"
// BEST-NEXT: return

// BAD: fuse is not a pass from TTIR to TTIR
func.func @main(%x: !t) -> !t {
  %0 = "ttir.max"(%x) <{dim_arg = [1 : i32], keep_dim = true}> : (!t) -> !row
  %1 = "ttir.subtract"(%x, %0) : (!t, !row) -> !t
  %2 = "ttir.exp"(%1) : (!t) -> !t
  %3 = "ttir.sum"(%2) <{dim_arg = [1 : i32], keep_dim = true}> : (!t) -> !row
  %4 = "ttir.div"(%2, %3) : (!t, !row) -> !t
  return %4 : !t
}
