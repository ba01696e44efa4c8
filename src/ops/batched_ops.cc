// Ops that treat each item of a batch alone, and need each item whole.
#include "ops/families.h"

namespace graphshard {

OpFamily batched_ops() {
  return {
      "Recurrent cells and other ops by batch",
      {
          {"LSTMBlockCell", "n _, n c, n c, - -> n c; whole c; nonempty n"},
          {"LSTMBlockCellGrad",
           "n _, n c, n c, _ g, p, -, -, -, n c -> n c, n g, p; sum n; whole c g p; nonempty n"},
          {"BlockLSTM BlockLSTMV2", "-, t n _, n c, n c, - -> t n c; whole t c; nonempty n"},
          {"BlockLSTMGrad BlockLSTMGradV2",
           "-, t n e, n c, n c, a g, p, -, -, -, t n c -> t n e, n c, n c, a g, p, p, p, g; sum n; "
           "whole t e c a g p; nonempty n"},
          {"GRUBlockCell", "n _, n c, - -> n c; whole c; nonempty n"},
          {"GRUBlockCellGrad",
           "n e, n c, _ g, -, -, -, n c -> n e, n c, n c, n g; whole e c g; nonempty n"},
          {"CTCLoss", "t n c, -, -, n -> n, t n c; whole t c; nonempty n; code ctc_loss n"},
          {"CTCGreedyDecoder", "_ n _, n -> _ 2, _, 2, n 1; nonempty n; code sparse_rows n"},
          {"IsotonicRegression", "... c -> ... c; whole c"},
          {"NearestNeighbors", "n _, - -> n _; nonempty n"},
      }};
}

}  // namespace graphshard
