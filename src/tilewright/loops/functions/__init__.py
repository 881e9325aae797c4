"""Math functions in f32 and f64 as straight-line arithmetic, which vectorizes. docs/numerics.md gives their errors."""
