// Finds out at run time which paths this processor can run.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "path.h"

namespace tokenmill {

// The paths that this processor can run, by name and fastest first.
std::vector<std::pair<std::string, const Path*>> runnable_paths();

// Whether the processor has AMX, even if the operating system does not allow its use. Always false
// outside Linux.
bool has_amx();

// Returns `path` if its matmuls take float inputs. If they take bf16, returns the best path that
// takes floats. That path reads every weight format, so one call may mix formats.
const Path* with_float_operands(const Path* path);

}  // namespace tokenmill
