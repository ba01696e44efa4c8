#pragma once

#include <string_view>

namespace graphshard {

// On a branch's result that has a shape only because another branch's has. Nothing reads it.
inline constexpr std::string_view kStandInAttr = "_stand_in";

}  // namespace graphshard
