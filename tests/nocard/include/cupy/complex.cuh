// In place of CuPy's header, which every kernel includes and which is slow to compile.
// minigrad has no complex tensors, so the functions that name the type are never called.
#pragma once

namespace thrust {
template <class T> struct complex;
template <class T> T norm(const complex<T>&);
}
using thrust::complex;
