#pragma once

#include "ops/facts.h"

namespace graphshard {

// What an op's description may ask of the things that hold tensors: variables, lists, arrays,
// stacks and optionals. All handles that may meet are one container, with one element shape.
class Containers {
 public:
  virtual ~Containers() = default;

  virtual int create(const Node& creator) = 0;
  // The variable that a VarHandleOp names, or none if it is not to be sharded.
  virtual int variable(const Node& handle) = 0;
  // Sizes that differ between elements are unknown.
  virtual Facts read(int container) = 0;
  virtual void write(int container, const Facts& element) = 0;
  // A promise about the elements, where unknown sizes say nothing.
  virtual void declare(int container, const Facts& element) = 0;
  // An element may be one that was never written, and so all zeros.
  virtual void forget_contents(int container) = 0;
  virtual void merge(int a, int b) = 0;
};

}  // namespace graphshard
