// Every kernel includes CuPy's header, which is slow to compile. Only one of complex values gets it.
#pragma once

#ifdef HAS_COMPLEX_VALUES
#include_next <cupy/complex.cuh>
#else
namespace thrust {
template <class T> struct complex;
template <class T> T norm(const complex<T>&);
}
using thrust::complex;
#endif
