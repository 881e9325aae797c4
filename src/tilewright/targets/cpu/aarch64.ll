; What differs by architecture: a spin hint, the floating-point mode (FPCR's FZ bit), and a steady counter.

define internal void @tw_pause() {
  call void @llvm.aarch64.hint(i32 1)
  ret void
}

define void @tw_set_mode(i64 %mode) {
  call void @llvm.aarch64.set.fpcr(i64 %mode)
  ret void
}

; Returns the mode to restore.
define i64 @tw_flush_denormals() {
  %old = call i64 @llvm.aarch64.get.fpcr()
  %new = or i64 %old, u0x1000000
  call void @tw_set_mode(i64 %new)
  ret i64 %old
}

define internal i64 @tw_ticks() {
  %ticks = call i64 @llvm.read_volatile_register.i64(metadata !{!"cntvct_el0"})
  ret i64 %ticks
}
