#include "graphshard/op_list.h"

#include <array>

#include "ops/description.h"
#include "ops/stablehlo/translation.h"
#include "support/text.h"

namespace graphshard {
namespace {

constexpr std::string_view kPageHead = R"(# Ops

`graphshard ops --markdown` writes this page from the tables in `src/ops`.

{} ops have a rule, and run on shards. Any other op is replicated: its inputs are gathered, its work
is not divided, and the summary of `shard` lists it. So is an op whose rule needs a rank, an axis or a
bound that is known only at run time. [Architecture](architecture.md#adding-an-op) says how to add one.

## Reading a rule

`i k, k j -> i j; sum k` lists the dimensions of the operands, then those of the results. The last
pattern on each side also applies to any further tensors.

| Text | Meaning |
|---|---|
| a name | a dimension that can be split |
| `_`, `3` | a dimension that is never split |
| `...`, `*` | any number of dimensions: the same in all operands, or broadcast between them |
| `-` | a tensor that is replicated |
| `shape h w`, `size s` | an operand that gives sizes |
| `sum k`, `max k`, ... | results that lack `k` are combined across its shards |
| `whole k` | `k` is never split |
| `nonempty k` | an empty shard of `k` is padded for the kernel |
| `code NAME k` | splitting `k` takes the code of that name in `src/spmd/handlers` |
| `swap`, `channels` | attrs transpose an operand, or put the channels first |
| `linear`, `additive` | a partial sum passes through the op, and is reduced later |
)";

struct Unlisted {
  std::string_view reason;
  std::string_view ops;
};

constexpr std::array kRewritten = {
    Unlisted{"Control flow and calls: what is inside them is split",
             "BatchFunction Case ControlTrigger Enter Exit IdentityN If LoopCond Merge "
             "NextIteration NoOp "
             "PartitionedCall RefSwitch StatefulPartitionedCall StatelessCase StatelessIf "
             "StatelessWhile Switch While"},
    Unlisted{"Reference variables: they become resource variables, which are split",
             "Apply* Assign AssignAdd AssignSub IsVariableInitialized Scatter* SparseApply* "
             "Variable VariableV2"},
    Unlisted{"TPU ops: `lower` replaces them", "ConfigureDistributedTPU TPU* _TPUCompileMlir"},
    Unlisted{"A function's arguments and results", "_Arg _Retval"},
    Unlisted{"They state a layout, which `shard` takes",
             "CopyToMesh* Relayout RelayoutGrad XlaSharding"},
    Unlisted{"They become the ops that they were fused from",
             "_FusedBatchNormEx _FusedConv2D _FusedConv3D "
             "_FusedDepthwiseConv2dNative _FusedMatMul"},
    Unlisted{"They exist only inside DTensor or TensorFlow's MLIR",
             "DTensor* IfRegion WhileRegion"},
};

constexpr std::array kCommonReplicatedOps = {
    Unlisted{"They have no operand to split; each device keeps its part of the result",
             "Const Placeholder PlaceholderWithDefault Range"},
    Unlisted{
        "They work on a few numbers or names",
        "BroadcastGradientArgs ConcatOffset CudnnRNNParamsSize InvertPermutation RngReadAndSkip "
        "ShardedFilename StatelessRandomGetKeyCounter"},
    Unlisted{"Each result depends on all the elements before it",
             "LogUniformCandidateSampler SparseFillEmptyRows StringNGrams Unique"},
    Unlisted{"They read or make one string",
             "DecodeWav HistogramSummary MergeSummary ParseSingleExample ScalarSummary "
             "StringFormat"},
    Unlisted{"They have a side effect, which must happen once",
             "Assert FlushSummaryWriter MatchingFiles MergeV2Checkpoints PrintV2 SummaryWriter "
             "WriteSummary"},
    Unlisted{"They use a table, queue or input pipeline, which lives on one device",
             "*Dataset* FIFOQueueV2 HashTableV2 InitializeTableFromTextFileV2 "
             "Iterator* LookupTable* MakeIterator OneShotIterator Queue*"},
};

std::string in_code(const auto& names) { return fmt::format("`{}`", join(names, "` `")); }

std::string table_of(std::string_view title, std::span<const Unlisted> groups) {
  std::string text = fmt::format("\n## {}\n\n| Why | Ops |\n|---|---|\n", title);
  for (const Unlisted& group : groups) {
    text += fmt::format("| {} | {} |\n", group.reason, in_code(split(group.ops, ' ')));
  }
  return text;
}

std::map<std::string_view, const OpList::Row*> rows_by_op(const OpList& list) {
  std::map<std::string_view, const OpList::Row*> sorted;
  for (const OpList::Row& row : list.rows) {
    for (const std::string& op : row.ops) sorted[op] = &row;
  }
  return sorted;
}

size_t count_split(const OpList& list) {
  size_t count = 0;
  for (const OpList::Row& row : list.rows) count += row.splits ? row.ops.size() : 0;
  return count;
}

}  // namespace

OpList list_ops() {
  OpList list;
  for (const OpFamily& family : op_families()) {
    for (const OpRow& row : family.rows) {
      // Rows that differ only in their traits are listed as one.
      if (&row == family.rows.data() || row.notation != (&row - 1)->notation) {
        list.rows.push_back({std::string(family.name),
                             {},
                             std::string(trim(row.notation)),
                             row.notation.find("->") != std::string_view::npos,
                             !family.name.empty() && !row.notation.empty()});
      }
      std::vector<std::string>& ops = list.rows.back().ops;
      for (const std::string_view op : split(row.ops, ' ')) ops.emplace_back(op);
      std::ranges::sort(ops);
    }
  }
  return list;
}

std::string OpList::to_text() const {
  std::string text;
  for (const auto& [op, row] : rows_by_op(*this)) {
    if (row->splits) text += fmt::format("{:<44} {}\n", op, row->description);
  }
  return text + fmt::format("{} ops can be split; any other is replicated.\n", count_split(*this));
}

// The tables' text holds nothing that JSON escapes.
std::string OpList::to_json() const {
  std::vector<std::string> entries;
  const std::vector<std::string_view> translated = hlo::translated_ops();
  for (const auto& [op, row] : rows_by_op(*this)) {
    entries.push_back(fmt::format(
        R"(  {{"op": "{}", "family": "{}", "description": "{}", "splits": {}, "stablehlo": {}}})",
        op, row->family, row->description, row->splits, is_one_of(op, translated)));
  }
  return fmt::format("[\n{}\n]", join(entries, ",\n"));
}

std::string OpList::to_markdown() const {
  std::string text = fmt::format(kPageHead, count_split(*this));
  std::string_view family;
  for (const Row& row : rows) {
    if (!row.splits) continue;
    if (std::exchange(family, row.family) != row.family) {
      text += fmt::format("\n## {}\n\n| Ops | What can be split |\n|---|---|\n", family);
    }
    text += fmt::format("| {0} | {1}{2}{1} |\n", in_code(row.ops), row.is_notation ? "`" : "",
                        row.description);
  }
  std::vector<std::string_view> shaped;
  for (const auto& [op, row] : rows_by_op(*this)) {
    if (!row->splits) shaped.push_back(op);
  }
  return text + table_of("Ops that need no rule", kRewritten) +
         table_of("Common ops that are replicated", kCommonReplicatedOps) +
         fmt::format(
             "\nThese ops are replicated too, but their results' shapes are known, so what follows "
             "them can be split:\n\n{}\n",
             in_code(shaped)) +
         fmt::format(
             "\n## StableHLO\n\n[`--emit stablehlo`](xla.md) translates these {} ops, and control "
             "flow:\n\n{}\n",
             hlo::translated_ops().size(), in_code(hlo::translated_ops()));
}

}  // namespace graphshard
