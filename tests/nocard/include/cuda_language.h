// As much of CUDA C++ as CuPy's kernels use, in plain C++. It is compiled once, for all kernels.
#define _GLIBCXX_BITS_SPECFUN_H  // leaves out Bessel functions and their kin, which are slow to compile
#include <assert.h>
#include <math.h>
#include <stddef.h>

#include <type_traits>
#include <utility>

#include "threads.h"

#define __CUDACC_VER_MAJOR__ 12
#define __global__
#define __device__
#define __host__
#define __constant__
#define __forceinline__ inline
#define __launch_bounds__(...)

// One block runs at a time, so its shared memory can be static.
#define __shared__ alignas(16) static
inline void __syncthreads() { stop_at(BLOCK_BARRIER); }
inline void __syncwarp(unsigned mask = 0) { stop_at(WARP_BARRIER); }

template <class T> T __shfl_xor_sync(unsigned mask, T mine, int lanes, int width = 32) {
  static T offered[1024];
  offered[threadIdx.x] = mine;
  __syncwarp();
  T theirs = offered[threadIdx.x ^ lanes];
  __syncwarp();
  return theirs;
}

// One thread runs at a time, so every update is atomic.
#define ATOMICS(T)                                                                            \
  inline T atomicExch(T* at, T x) { return std::exchange(*at, x); }                           \
  inline T atomicCAS(T* at, T expected, T x) { return atomicExch(at, *at == expected ? x : *at); } \
  inline T atomicAdd(T* at, T x) { return atomicExch(at, *at + x); }
ATOMICS(int) ATOMICS(unsigned) ATOMICS(unsigned long long) ATOMICS(float) ATOMICS(double)

template <class To, class From> To same_bits(From x) { return __builtin_bit_cast(To, x); }
#define __int_as_float same_bits<float, int>
#define __float_as_int same_bits<int, float>
#define __longlong_as_double same_bits<double, long long>
#define __double_as_longlong same_bits<long long, double>
#define __popc __builtin_popcount
#define __popcll __builtin_popcountll
inline int __clz(unsigned x) { return x ? __builtin_clz(x) : 32; }

// CUDA's min and max take any two numbers, and pass over a NaN.
template <class A, class B>
using Number = std::enable_if_t<std::is_arithmetic_v<A> && std::is_arithmetic_v<B>,
                                std::common_type<A, B>>;
template <class A, class B> typename Number<A, B>::type min(A a, B b) { return b < a || a != a ? b : a; }
template <class A, class B> typename Number<A, B>::type max(A a, B b) { return b > a || a != a ? b : a; }
template <class T> T rsqrt(T x) { return 1 / sqrt(x); }
template <class T> T sinpi(T x) { return sin(M_PI * x); }

// A launch passes an array of pointers, one to each of the kernel's arguments.
template <class... Types, size_t... i>
void unpack(void (*kernel)(Types...), void** arguments, std::index_sequence<i...>) {
  kernel(*static_cast<Types*>(arguments[i])...);
}
template <class... Types> void unpack(void (*kernel)(Types...), void** arguments) {
  unpack(kernel, arguments, std::index_sequence_for<Types...>());
}
#define ENTRY(symbol, ...)                                                             \
  extern "C" __attribute__((externally_visible)) void symbol(void** arguments) {       \
    unpack(__VA_ARGS__, arguments);                                                    \
  }

#include <cupy/atomics.cuh>
#include <cupy/carray.cuh>
#include <cupy/complex.cuh>
