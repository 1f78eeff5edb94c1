// These headers are what every CUDA kernel and fragment may use. The compiler is given ptx.cuh, this file, the
// constants, and then the kernel.
#include "numbers.cuh"
#include "minifloats.cuh"
#include "projection.cuh"
#include "slots.cuh"
#include "weights.cuh"
