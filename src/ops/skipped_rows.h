// TensorFlow drops rows by making a tensor shorter. Where shapes must be static they stay, and
// these attrs say which ones count for nothing.
#pragma once

#include <cstdint>
#include <string_view>

namespace graphshard {

// On a Unique: it gives its operand as it is, and for each element the first place that has it.
inline constexpr std::string_view kKeepsRepeatsAttr = "_keeps_repeats";
// On an op that updates rows: only the first update for each row counts.
inline constexpr std::string_view kSkipsRepeatsAttr = "_skips_repeats";
// On the same: an index of `kForeignIndex` is another shard's, and no error.
inline constexpr std::string_view kSkipsForeignAttr = "_skips_foreign";
inline constexpr int64_t kForeignIndex = -2;

}  // namespace graphshard
