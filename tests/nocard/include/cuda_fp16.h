// CUDA's 16-bit float, on top of GCC's. CuPy's float16 wraps it.
#pragma once

struct __half_raw { unsigned short x; };

struct half {
  _Float16 value;
  half() = default;
  half(double x) : value(x) {}
  half(__half_raw raw) : value(same_bits<_Float16>(raw.x)) {}
  operator float() const { return value; }
  operator __half_raw() const { return {same_bits<unsigned short>(value)}; }
};

inline unsigned short __half_as_ushort(half x) { return same_bits<unsigned short>(x); }
inline half __ushort_as_half(unsigned short x) { return __half_raw{x}; }
