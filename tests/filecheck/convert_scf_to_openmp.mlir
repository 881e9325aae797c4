// RUN: tilewright opt --convert-scf-to-openmp="schedule=dynamic,4" %s | filecheck %s

// One region spans both loops.
// CHECK-LABEL: @twice
// CHECK: "omp.parallel"
// CHECK: arith.constant 4 : i32
// CHECK-NEXT: "omp.wsloop"{{.*}}schedulekind dynamic
// CHECK-NEXT: "omp.loop_nest"
// CHECK-NOT: omp.parallel
// CHECK: "omp.wsloop"
// CHECK: "omp.terminator"
func.func @twice(%x: memref<8xf32>) {
  %0 = arith.constant 0 : index
  %1 = arith.constant 1 : index
  %8 = arith.constant 8 : index
  %one = arith.constant 1.0 : f32
  "scf.parallel"(%0, %8, %1) <{operandSegmentSizes = array<i32: 1, 1, 1, 0>}> ({
  ^bb0(%i: index):
    memref.store %one, %x[%i] : memref<8xf32>
    scf.reduce
  }) : (index, index, index) -> ()
  scf.parallel (%i) = (%0) to (%8) step (%1) {
    %old = memref.load %x[%i] : memref<8xf32>
    %new = arith.addf %old, %one : f32
    memref.store %new, %x[%i] : memref<8xf32>
    scf.reduce
  }
  return
}

// A store outside the loop must happen once, so the region holds only the loop.
// CHECK-LABEL: @stores_first
// CHECK: memref.store
// CHECK: "omp.parallel"
// CHECK-NEXT: "omp.wsloop"
func.func @stores_first(%x: memref<8xf32>) {
  %0 = arith.constant 0 : index
  %1 = arith.constant 1 : index
  %8 = arith.constant 8 : index
  %one = arith.constant 1.0 : f32
  memref.store %one, %x[%0] : memref<8xf32>
  scf.parallel (%i) = (%1) to (%8) step (%1) {
    memref.store %one, %x[%i] : memref<8xf32>
    scf.reduce
  }
  return
}
