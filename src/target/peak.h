#pragma once

#include "target/hardware.h"

namespace graphshard {

// The operations a second that the maker gives, for a profile that has a built-in GPU's rate.
// Otherwise the profile's own rate is the only peak that is known.
double peak_flops(const Hardware& hardware, bool is_half);

}  // namespace graphshard
