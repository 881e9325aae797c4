; What differs by architecture: a spin hint, the floating-point mode (MXCSR's FTZ and DAZ bits), and a steady counter.

define internal void @tw_pause() {
  call void @llvm.x86.sse2.pause()
  ret void
}

define void @tw_set_mode(i64 %mode) {
  %slot = alloca i32
  %bits = trunc i64 %mode to i32
  store i32 %bits, ptr %slot
  call void @llvm.x86.sse.ldmxcsr(ptr %slot)
  ret void
}

; Returns the mode to restore.
define i64 @tw_flush_denormals() {
  %slot = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %slot)
  %bits = load i32, ptr %slot
  %old = zext i32 %bits to i64
  %new = or i64 %old, u0x8040
  call void @tw_set_mode(i64 %new)
  ret i64 %old
}

define internal i64 @tw_ticks() {
  %ticks = call i64 @llvm.readcyclecounter()
  ret i64 %ticks
}
