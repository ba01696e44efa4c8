// Ops that treat each item of a batch alone, and need each item whole.
#include "ops/families.h"

namespace graphshard {

OpFamily batched_ops() {
  return {"By batch",
          {
              {"Cholesky MatrixInverse MatrixSquareRoot", "... i j -> ... i j; whole i j"},
              {"MatrixBandPart", "... i j, - -> ... i j; whole i j"},
              {"ResizeArea ResizeBicubic ResizeBilinear ResizeNearestNeighbor",
               "n _ _ c, shape h w -> n h w c; whole h w; nonempty c"},
              {"ResizeBicubicGrad ResizeBilinearGrad",
               "n _ _ c, n h w c -> n h w c; whole h w; nonempty c"},
              {"RFFT", "... _, - -> ... _; nonempty ..."},
          }};
}

}  // namespace graphshard
