// A classifier of two layers in TTIR. The file holds no weights: each call passes them.
#weight = #ttcore.argument_type<parameter>

func.func @main(
    %x: tensor<32x64xf32>,
    %hidden: tensor<64x128xf32> {ttcore.argument_type = #weight},
    %head: tensor<128x10xf32> {ttcore.argument_type = #weight}
) -> tensor<32x10xf32> {
  %0 = "ttir.matmul"(%x, %hidden) : (tensor<32x64xf32>, tensor<64x128xf32>) -> tensor<32x128xf32>
  %1 = "ttir.gelu"(%0) : (tensor<32x128xf32>) -> tensor<32x128xf32>
  %2 = "ttir.matmul"(%1, %head) : (tensor<32x128xf32>, tensor<128x10xf32>) -> tensor<32x10xf32>
  return %2 : tensor<32x10xf32>
}
