#pragma once

#include <string>
#include <utility>
#include <vector>

#include "kernels.h"

namespace tokenmill {

// The paths that this processor can run, by name and fastest first.
std::vector<std::pair<std::string, const Path*>> runnable_paths();

// Whether the processor has it, even if the system withholds it. False off Linux.
bool has_amx();

// Itself, unless its products take bf16 inputs: then the best path whose products take floats. It
// reads every other format too, so one call may mix them.
const Path* with_float_operands(const Path* path);

}  // namespace tokenmill
