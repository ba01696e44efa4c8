// What a model compiles with XLA (`jit_compile=True`) is inlined and split like the rest, but its
// nodes carry a mark. `backend/tensorflow/compiled_groups.h` has XLA compile them again on each
// device.
#pragma once

#include "ir/graph.h"

namespace graphshard {

// TensorFlow's: on a function and on its calls.
inline constexpr std::string_view kMustCompileAttr = "_XlaMustCompile";
// TensorFlow's: on the nodes of a `jit_scope`, which it compiles if it can.
inline constexpr std::string_view kMayCompileAttr = "_XlaCompile";
inline constexpr std::string_view kJitScopeAttr = "_XlaScope";
// TensorFlow's: Grappler does not fold the node.
inline constexpr std::string_view kPinnedAttr = "_grappler_do_not_remove";
// A `Compiled`, on the nodes of a program and of a local program.
inline constexpr std::string_view kCompiledAttr = "_compiled";

enum class Compiled : uint8_t {
  kNo,
  kYes,
  // The same, within a compiled loop: XLA does not know such a node's indices when it compiles.
  kInLoop,
  // Added by the partitioner around a compiled node. It gives the same results either way.
  kOptional,
};

inline Compiled compiled_mark(const Node& node) {
  const AttrValue mark = node.attr(kCompiledAttr);
  return mark.present() ? static_cast<Compiled>(mark.integer()) : Compiled::kNo;
}

inline bool is_compiled(const Node& node) { return node.has_attr(kCompiledAttr); }

inline void set_compiled(Node& node, Compiled mark) {
  if (mark != Compiled::kNo) node.set_attr(kCompiledAttr, attr::integer(static_cast<int>(mark)));
}

inline bool is_in_jit_scope(const Node& node) {
  return node.has_attr(kMayCompileAttr) && node.attr(kMayCompileAttr).boolean();
}

// Sizes are known, and folded, when a function is compiled.
inline bool measures_sizes(const Node& node) {
  return node.is("Shape") || node.is("ShapeN") || node.is("Size");
}

// Stateless random ops, but also StatelessIf and its kin.
inline bool is_named_stateless(const Node& node) { return node.op().starts_with("Stateless"); }

// The attrs that a node's local copy must keep.
inline bool is_compilation_attr(std::string_view key) {
  return key == kCompiledAttr || key == kMayCompileAttr || key == kJitScopeAttr ||
         key == kPinnedAttr;
}

}  // namespace graphshard
