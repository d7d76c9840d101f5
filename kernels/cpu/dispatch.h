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

}  // namespace tokenmill
