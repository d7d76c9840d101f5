// The x86 intrinsics.
#pragma once

#pragma GCC diagnostic push
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // GCC 12 warns of its own intrinsics.
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
