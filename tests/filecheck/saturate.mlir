// RUN: tilewright opt %s --create-eclasses --saturate | filecheck %s
// RUN: tilewright opt %s --create-eclasses --saturate | tilewright opt | tilewright opt --saturate --extract | filecheck %s --check-prefix=BEST
// RUN: tilewright opt %s --create-eclasses | tilewright opt --extract | filecheck %s --check-prefix=SAME

!square = tensor<64x64xf32>
!column = tensor<64x1xf32>
// CHECK: tilewright.changes = ["saturate: the search stopped after {{.*}} nodes: the rules had nothing to add"]
// CHECK: equivalence.graph
// CHECK: [[TOP:%\w+]] = equivalence.class {{%\w+}}, {{%\w+}} : tensor<64x1xf32>
// CHECK: equivalence.yield [[TOP]]

// BEST: @main([[A:%\w+]]: {{.*}}, [[B:%\w+]]: {{.*}}, [[C:%\w+]]: tensor<64x1xf32>
// BEST-NEXT: [[INNER:%\w+]] = "ttir.matmul"([[B]], [[C]])
// BEST-NEXT: "ttir.matmul"([[A]], [[INNER]])
// BEST-NEXT: return

// SAME: as it was
// SAME-NEXT: "ttir.matmul"{{.*}} -> tensor<64x64xf32>
// SAME-NEXT: "ttir.matmul"
// SAME-NEXT: return
func.func @main(%a: !square, %b: !square, %c: !column) -> !column {
  %0 = "ttir.matmul"(%a, %b) : (!square, !square) -> !square
  %1 = "ttir.matmul"(%0, %c) : (!square, !column) -> !column
  return %1 : !column
}
