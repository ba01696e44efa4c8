#include "io/text_protobuf.h"

#include "support/error.h"

namespace graphshard {

std::string text_protobuf_to_wire(std::string_view, ModelFormat) {
  fail("text protobuf is not supported");
}

std::string graph_def_to_text_protobuf(std::string_view) { fail("text protobuf is not supported"); }

}  // namespace graphshard
