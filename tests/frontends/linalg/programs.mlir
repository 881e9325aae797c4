// Each function is a case. Its float arguments hold small whole numbers, and its integer ones hold 0, 1 or 2.

func.func @argmax(%x: tensor<4x9xf32>) -> (tensor<4xf32>, tensor<4xi64>) {
  %low = arith.constant dense<0xFF800000> : tensor<4xf32>
  %zero = arith.constant dense<0> : tensor<4xi64>
  %r:2 = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i)>, affine_map<(i, j) -> (i)>], iterator_types = ["parallel", "reduction"]} ins(%x : tensor<4x9xf32>) outs(%low, %zero : tensor<4xf32>, tensor<4xi64>) {
  ^bb0(%a: f32, %best: f32, %at: i64):
    %j = linalg.index 1 : index
    %k = arith.index_cast %j : index to i64
    %m = arith.maximumf %a, %best fastmath<nnan,ninf> : f32
    %c = arith.cmpf ogt, %a, %best : f32
    %s = arith.select %c, %k, %at : i64
    linalg.yield %m, %s : f32, i64
  } -> (tensor<4xf32>, tensor<4xi64>)
  return %r#0, %r#1 : tensor<4xf32>, tensor<4xi64>
}

func.func @rounded_online_softmax(%x: tensor<7x3xf32>, %m0: tensor<3xf32>, %all: tensor<7x3xf32>) -> (tensor<3xf32>, tensor<3xf32>, tensor<7x3xf32>) {
  %zero = arith.constant dense<0.0> : tensor<3xf32>
  %r:3 = linalg.generic {indexing_maps = [affine_map<(j, i) -> (j, i)>, affine_map<(j, i) -> (i)>, affine_map<(j, i) -> (i)>, affine_map<(j, i) -> (j, i)>], iterator_types = ["reduction", "parallel"]} ins(%x : tensor<7x3xf32>) outs(%m0, %zero, %all : tensor<3xf32>, tensor<3xf32>, tensor<7x3xf32>) attrs = {note = "kept"} {
  ^bb0(%a: f32, %m: f32, %s: f32, %unused: f32):
    %n = arith.maximumf %a, %m : f32
    %d = arith.subf %m, %n : f32
    %e = math.exp %d : f32
    %f = arith.subf %a, %n : f32
    %g = math.exp %f : f32
    %t = math.fma %s, %e, %g : f32
    linalg.yield %n, %t, %t : f32, f32, f32
  } -> (tensor<3xf32>, tensor<3xf32>, tensor<7x3xf32>)
  return %r#0, %r#1, %r#2 : tensor<3xf32>, tensor<3xf32>, tensor<7x3xf32>
}

func.func @diagonal_and_tiles(%x: tensor<8xf32>, %square: tensor<8x8xf32>, %tiles: tensor<3x3xf32>) -> (tensor<8x8xf32>, tensor<3x3xf32>) {
  %r:2 = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> (i, i)>, affine_map<(i) -> (i mod 3, i floordiv 3)>], iterator_types = ["parallel"]} ins(%x : tensor<8xf32>) outs(%square, %tiles : tensor<8x8xf32>, tensor<3x3xf32>) {
  ^bb0(%a: f32, %b: f32, %c: f32):
    %s = arith.subf %a, %b : f32
    %t = arith.mulf %a, %c : f32
    linalg.yield %s, %t : f32, f32
  } -> (tensor<8x8xf32>, tensor<3x3xf32>)
  return %r#0, %r#1 : tensor<8x8xf32>, tensor<3x3xf32>
}

func.func @tensors_in_a_body(%x: tensor<3x4xf32>, %at: tensor<5xindex>, %out: tensor<5xf32>) -> tensor<5xf32> {
  %r = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> (i)>], iterator_types = ["parallel"]} ins(%at : tensor<5xindex>) outs(%out : tensor<5xf32>) {
  ^bb0(%i: index, %o: f32):
    %row = tensor.extract_slice %x[%i, 0] [1, 4] [1, 1] : tensor<3x4xf32> to tensor<4xf32>
    %start = tensor.from_elements %o : tensor<f32>
    %sum = linalg.reduce { arith.addf } ins(%row : tensor<4xf32>) outs(%start : tensor<f32>) dimensions = [0]
    %s = tensor.extract %sum[] : tensor<f32>
    linalg.yield %s : f32
  } -> tensor<5xf32>
  return %r : tensor<5xf32>
}

func.func @control_in_a_body(%x: tensor<3x4xi32>, %table: tensor<2xi32>) -> tensor<3x4xi32> {
  %r = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i, j)>], iterator_types = ["parallel", "parallel"]} outs(%x : tensor<3x4xi32>) {
  ^bb0(%a: i32):
    %j = linalg.index 1 : index
    %one = arith.constant 1 : i32
    %nine = arith.constant 9 : i32
    %start = scf.index_switch %j -> i32
    case 1 {
      %t = tensor.extract %table[%j] : tensor<2xi32>
      scf.yield %t : i32
    }
    case 3 {
      scf.yield %nine : i32
    }
    default {
      scf.yield %a : i32
    }
    %w:2 = scf.while (%n = %start, %steps = %one) : (i32, i32) -> (i32, i32) {
      %c = arith.cmpi slt, %n, %nine : i32
      %more = arith.addi %steps, %one overflow<nsw> : i32
      scf.condition(%c) %more, %n : i32, i32
    } do {
    ^bb0(%steps: i32, %n: i32):
      %m = arith.addi %n, %steps : i32
      scf.yield %m, %steps : i32, i32
    }
    %p = arith.muli %w#0, %w#1 : i32
    linalg.yield %p : i32
  } -> tensor<3x4xi32>
  return %r : tensor<3x4xi32>
}

func.func @map_and_reduce(%x: tensor<2x3x4xf32>, %y: tensor<2x3x4xf32>, %a: tensor<3xf32>, %b: tensor<3xf32>) -> (tensor<2x3x4xf32>, tensor<3xf32>, tensor<3xf32>, tensor<3xf32>) {
  %e = tensor.empty() : tensor<2x3x4xf32>
  %d = linalg.map { arith.subf } ins(%x, %y : tensor<2x3x4xf32>, tensor<2x3x4xf32>) outs(%e : tensor<2x3x4xf32>)
  %m = linalg.map ins(%d : tensor<2x3x4xf32>) outs(%e : tensor<2x3x4xf32>) (%in: f32, %out: f32) {
    %s = arith.mulf %in, %in : f32
    linalg.yield %s : f32
  }
  %s = linalg.reduce { arith.subf } ins(%m : tensor<2x3x4xf32>) outs(%a : tensor<3xf32>) dimensions = [0, 2]
  %r:2 = linalg.reduce ins(%x, %y : tensor<2x3x4xf32>, tensor<2x3x4xf32>) outs(%a, %b : tensor<3xf32>, tensor<3xf32>) dimensions = [0, 2] (%p: f32, %q: f32, %u: f32, %v: f32) {
    %0 = arith.subf %p, %u : f32
    %1 = arith.minnumf %q, %v : f32
    linalg.yield %0, %1 : f32, f32
  }
  return %m, %s, %r#0, %r#1 : tensor<2x3x4xf32>, tensor<3xf32>, tensor<3xf32>, tensor<3xf32>
}

func.func @rounded_movement(%x: tensor<2x3x4xf32>, %s: f32) -> (tensor<4x2x3xf32>, tensor<2x5x3x4x2xf32>, tensor<2x3x4xf32>, tensor<2x3x4xf32>) {
  %0 = tensor.empty() : tensor<4x2x3xf32>
  %t = linalg.transpose ins(%x : tensor<2x3x4xf32>) outs(%0 : tensor<4x2x3xf32>) permutation = [2, 0, 1]
  %1 = tensor.empty() : tensor<2x5x3x4x2xf32>
  %b = linalg.broadcast ins(%x : tensor<2x3x4xf32>) outs(%1 : tensor<2x5x3x4x2xf32>) dimensions = [1, 4]
  %2 = tensor.empty() : tensor<2x3x4xf32>
  %m = linalg.softmax dimension(1) ins(%x : tensor<2x3x4xf32>) outs(%2 : tensor<2x3x4xf32>) -> tensor<2x3x4xf32>
  %f = linalg.fill ins(%s : f32) outs(%2 : tensor<2x3x4xf32>) -> tensor<2x3x4xf32>
  return %t, %b, %m, %f : tensor<4x2x3xf32>, tensor<2x5x3x4x2xf32>, tensor<2x3x4xf32>, tensor<2x3x4xf32>
}

func.func @pack_and_unpack(%x: tensor<5x2x7xf32>, %p: f32, %tiles: tensor<2x2x3x4x2xf32>) -> (tensor<2x2x3x4x2xf32>, tensor<5x2x7xf32>) {
  %0 = tensor.empty() : tensor<2x2x3x4x2xf32>
  %a = linalg.pack %x padding_value(%p : f32) outer_dims_perm = [1, 2, 0] inner_dims_pos = [2, 0] inner_tiles = [4, 2] into %0 : tensor<5x2x7xf32> -> tensor<2x2x3x4x2xf32>
  %1 = tensor.empty() : tensor<5x2x7xf32>
  %b = linalg.unpack %tiles outer_dims_perm = [1, 2, 0] inner_dims_pos = [2, 0] inner_tiles = [4, 2] into %1 : tensor<2x2x3x4x2xf32> -> tensor<5x2x7xf32>
  return %a, %b : tensor<2x2x3x4x2xf32>, tensor<5x2x7xf32>
}

func.func @shapes(%x: tensor<6x4xf32>, %y: tensor<6x1xf32>) -> (tensor<2x12xf32>, tensor<4x6xf32>, tensor<6x9xf32>, index, index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %e = tensor.expand_shape %x [[0, 1], [2]] output_shape [2, 3, 4] : tensor<6x4xf32> into tensor<2x3x4xf32>
  %c = tensor.collapse_shape %e [[0], [1, 2]] : tensor<2x3x4xf32> into tensor<2x12xf32>
  %open = tensor.cast %x : tensor<6x4xf32> to tensor<?x?xf32>
  %rows = tensor.dim %open, %c0 : tensor<?x?xf32>
  %columns = tensor.dim %open, %c1 : tensor<?x?xf32>
  %sizes = tensor.from_elements %columns, %rows : tensor<2xindex>
  %r = tensor.reshape %open(%sizes) : (tensor<?x?xf32>, tensor<2xindex>) -> tensor<?x?xf32>
  %known = tensor.cast %r : tensor<?x?xf32> to tensor<4x6xf32>
  %j = tensor.concat dim(1) %x, %y, %x : (tensor<6x4xf32>, tensor<6x1xf32>, tensor<6x4xf32>) -> tensor<6x9xf32>
  %n = affine.apply affine_map<()[a, b] -> (a * b - a floordiv b)>()[%rows, %columns]
  %rank = tensor.rank %x : tensor<6x4xf32>
  return %c, %known, %j, %n, %rank : tensor<2x12xf32>, tensor<4x6xf32>, tensor<6x9xf32>, index, index
}

func.func @elements(%x: tensor<3x4xf32>, %i: index, %j: index, %s: f32) -> (f32, tensor<3x4xf32>, tensor<2x2xf32>, tensor<2x3xf32>, tensor<4x3xf32>) {
  %c1 = arith.constant 1 : index
  %a = tensor.extract %x[%i, %j] : tensor<3x4xf32>
  %b = tensor.extract %x[%c1, %c1] : tensor<3x4xf32>
  %t = tensor.generate {
  ^bb0(%p: index, %q: index):
    %v = tensor.extract %x[%q, %p] : tensor<3x4xf32>
    tensor.yield %v : f32
  } : tensor<4x3xf32>
  %y = tensor.insert %s into %x[%j, %c1] : tensor<3x4xf32>
  %z = tensor.insert %b into %y[%c1, %c1] : tensor<3x4xf32>
  %e = tensor.from_elements %a, %b, %s, %a : tensor<2x2xf32>
  %f = tensor.splat %s : tensor<2x3xf32>
  return %a, %z, %e, %f, %t : f32, tensor<3x4xf32>, tensor<2x2xf32>, tensor<2x3xf32>, tensor<4x3xf32>
}

func.func @on_tensors(%x: tensor<5xf32>, %n: tensor<5xi32>, %c: i1) -> (tensor<5xf32>, tensor<5xi32>, tensor<5xi1>) {
  %f = arith.sitofp %n : tensor<5xi32> to tensor<5xf32>
  %a = math.absf %x : tensor<5xf32>
  %s = arith.select %c, %a, %f : tensor<5xf32>
  %b = arith.bitcast %x : tensor<5xf32> to tensor<5xi32>
  %l = arith.cmpi ugt, %b, %n : tensor<5xi32>
  return %s, %b, %l : tensor<5xf32>, tensor<5xi32>, tensor<5xi1>
}

func.func @constants() -> (i32, i16, i1, i8, f64, bf16, tensor<3xi1>) {
  %nan = arith.constant 0xFFC00000 : f32
  %bits = arith.bitcast %nan : f32 to i32
  %inf = arith.constant 0xFC00 : f16
  %half = arith.bitcast %inf : f16 to i16
  %true = arith.constant true
  %wraps = arith.constant 255 : i8
  %tenth = arith.constant 1.0e-01 : f64
  %short = arith.constant -3.3 : bf16
  %flags = arith.constant dense<[true, false, true]> : tensor<3xi1>
  return %bits, %half, %true, %wraps, %tenth, %short, %flags : i32, i16, i1, i8, f64, bf16, tensor<3xi1>
}

func.func @branches(%x: tensor<4xf32>, %n: index, %c: i1) -> (tensor<4xf32>, index, f32) {
  %c9 = arith.constant 9 : index
  %never = arith.cmpi sgt, %n, %c9 : index
  scf.if %never {
    cf.assert %c, "not reached"
  }
  %zero = arith.constant 0.0 : f32
  %far = scf.if %never -> f32 {
    %v = tensor.extract %x[%c9] : tensor<4xf32>
    scf.yield %v : f32
  } else {
    scf.yield %zero : f32
  }
  %r:2 = scf.index_switch %n -> tensor<4xf32>, index
  case 2 {
    %y = arith.negf %x : tensor<4xf32>
    scf.yield %y, %n : tensor<4xf32>, index
  }
  case 0 {
    %y = arith.mulf %x, %x : tensor<4xf32>
    scf.yield %y, %c9 : tensor<4xf32>, index
  }
  default {
    %y = scf.execute_region -> tensor<4xf32> {
      %z = arith.addf %x, %x : tensor<4xf32>
      scf.yield %z : tensor<4xf32>
    }
    scf.yield %y, %c9 : tensor<4xf32>, index
  }
  return %r#0, %r#1, %far : tensor<4xf32>, index, f32
}

func.func @narrow_counters(%n: i8) -> (i8, i8) {
  %low = arith.constant -5 : i8
  %high = arith.constant 200 : i8
  %step = arith.constant 3 : i8
  %a = scf.for %i = %low to %n step %step iter_args(%s = %n) -> (i8) : i8 {
    %t = arith.subi %i, %s : i8
    scf.yield %t : i8
  }
  %b = scf.for unsigned %i = %n to %high step %step iter_args(%s = %n) -> (i8) : i8 {
    %t = arith.addi %i, %s : i8
    scf.yield %t : i8
  }
  return %a, %b : i8, i8
}

func.func @uneven_tiles(%a: tensor<7x4xf32>, %b: tensor<4x5xf32>, %c: tensor<7x5xf32>) -> tensor<7x5xf32> {
  %c0 = arith.constant 0 : index
  %c3 = arith.constant 3 : index
  %c7 = arith.constant 7 : index
  %r = scf.for %i = %c0 to %c7 step %c3 iter_args(%out = %c) -> (tensor<7x5xf32>) {
    %n = affine.min affine_map<(i) -> (-i + 7, 3)>(%i)
    %rows = tensor.extract_slice %a[%i, 0] [%n, 4] [1, 1] : tensor<7x4xf32> to tensor<?x4xf32>
    %old = tensor.extract_slice %out[%i, 0] [%n, 5] [1, 1] : tensor<7x5xf32> to tensor<?x5xf32>
    %new = linalg.matmul ins(%rows, %b : tensor<?x4xf32>, tensor<4x5xf32>) outs(%old : tensor<?x5xf32>) -> tensor<?x5xf32>
    %next = tensor.insert_slice %new into %out[%i, 0] [%n, 5] [1, 1] : tensor<?x5xf32> into tensor<7x5xf32>
    scf.yield %next : tensor<7x5xf32>
  }
  return %r : tensor<7x5xf32>
}

func.func @forall(%x: tensor<4x6xf32>, %out: tensor<4x6xf32>) -> tensor<4x6xf32> {
  %r = scf.forall (%i, %j) = (0, 0) to (4, 6) step (2, 3) shared_outs(%o = %out) -> (tensor<4x6xf32>) {
    %tile = tensor.extract_slice %x[%i, %j] [2, 2] [1, 1] : tensor<4x6xf32> to tensor<2x2xf32>
    %n = arith.negf %tile : tensor<2x2xf32>
    scf.forall.in_parallel {
      tensor.parallel_insert_slice %n into %o[%i, %j] [2, 2] [1, 2] : tensor<2x2xf32> into tensor<4x6xf32>
    }
  }
  return %r : tensor<4x6xf32>
}
