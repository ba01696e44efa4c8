// Attr values in the `.gs` text form.
#pragma once

#include <string>

#include "ir/attr.h"
#include "ir/text_scanner.h"

namespace graphshard {

// The text parses back to the same bytes: what has no readable form is given in base64.
std::string print_attr_value(AttrValue value);

EncodedAttr parse_attr_value(TextScanner& in);

}  // namespace graphshard
