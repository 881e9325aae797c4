; For any other architecture: no spin hint, and the floating-point mode stays as it is.

define internal void @tw_pause() {
  ret void
}

define void @tw_set_mode(i64 %mode) {
  ret void
}

define i64 @tw_flush_denormals() {
  ret i64 0
}

define internal i64 @tw_ticks() {
  %ticks = call i64 @llvm.readcyclecounter()
  ret i64 %ticks
}
