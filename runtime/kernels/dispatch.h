// Which kernels this CPU can run.
#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace foredraft {

// Best first. The last is always `portable`.
std::vector<const Kernels*> supported_kernels();

const Kernels& kernels_named(const std::string& name);

}  // namespace foredraft
