// A module as a binary GraphDef. It is part of the IR because nodes and functions stay views of
// these bytes until a pass looks into them.
#pragma once

#include <string>
#include <string_view>

#include "ir/module.h"

namespace graphshard {

class WireWriter;

// Fills an empty module. `bytes` must live as long as its arena.
void read_graph_def(std::string_view bytes, Module& module);

// Parses a function's source bytes; `Function` calls it on first use.
void read_function_body(Function& function);

// What no pass touched is written back as it came.
std::string write_graph_def(Module& module);
void write_graph_def(Module& module, WireWriter& out);

// "node:output:1", or an argument's name: how a function's body names a tensor.
std::string spell_in_function(Value value);

// TensorFlow wants [a-z][a-z0-9_]* in a signature.
std::string legal_argument_name(std::string_view name);

// Makes the argument and result names of a function's signature legal and unique.
void name_arguments(OpSignature& signature, Arena& arena);

}  // namespace graphshard
