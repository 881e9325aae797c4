func.func @main(%x: tensor<24x40xf32>, %y: tensor<40x72xf32>) -> tensor<24x72xf32> {
  %0 = "ttir.matmul"(%x, %y) : (tensor<24x40xf32>, tensor<40x72xf32>) -> tensor<24x72xf32>
  return %0 : tensor<24x72xf32>
}
