// Compiled once for each instruction set, into the namespace that TM_PATH names.
#include "attention.h"
#include "experts.h"
#include "linear.h"
#include "norm.h"
#include "pointwise.h"
#include "quantize.h"
#include "sample.h"

namespace tokenmill::TM_PATH {

extern const Path path{linear, squeeze,   quantize,  experts, pointwise,
                       norm,   head_norm, attention, sample,  score};

}  // namespace tokenmill::TM_PATH
