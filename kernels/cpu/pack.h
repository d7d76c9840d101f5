// Moving weights into and out of the packed layout, which all instruction sets share.
#pragma once

#include "kernels.h"

namespace tokenmill {

// Makes each of `source`'s rows, [inputs] bf16 at any alignment, the column that `columns` names.
void pack(Pool& pool, Pair* packed, const std::byte* source, const int32_t* columns, int inputs,
          int rows);

// The same for float16 or float32 rows, into `packed`, whose layout is that of `matrix`.
void pack(Pool& pool, Pair* packed, const Matrix& matrix, const std::byte* source,
          const int32_t* columns, int rows);

// The same for quantised rows.
void pack(Pool& pool, Pair* packed, const Matrix& matrix, const Levels& source,
          const int32_t* columns, int rows);

// The reverse, in float. So a tied embedding and output layer need only one copy.
void unpack(Pool& pool, const Matrix& matrix, float* out, const int32_t* columns, int rows);

}  // namespace tokenmill
