// What a kernel sees of threads.cpp.
#pragma once

struct dim3 { unsigned x, y, z; };
enum Stop { END, BLOCK_BARRIER, WARP_BARRIER };
using Kernel = void (*)(void** arguments);

extern dim3 threadIdx, blockIdx, blockDim, gridDim;
extern "C" void stop_at(Stop stop);
