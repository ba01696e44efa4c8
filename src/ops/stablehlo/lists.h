// What tensor lists, TensorArrays and stacks have in common. Elements keep their padding within
// them.
#pragma once

#include "ops/stablehlo/translation.h"

namespace graphshard::hlo {

// Zeros of a shape that the lanes know. Absent if they do not know it all.
Item zeros_of_shape(Code& code, const ByLane<Literal>& shape, DataType type);

Item with_capacity(Item list, int64_t capacity);
// The list, ready to take such an element.
Item prepared_for(Item list, const Item& element);
Item element_at(const Item& list, X index);
Item with_element(Item list, X index, const Item& element);
// Along a first dimension that all lanes agree on.
Item list_of_rows(X x);
Tensor rows_at(const Item& list, X indices);
Item with_rows(Item list, X indices, X rows, std::string_view op = {});
// All its elements. The call fails if the list is shorter than was foreseen.
Tensor stacked(Op& c, const Item& list);
// The same, joined along their first dimension, and the length of each along that.
Items concatenated(Op& c, const Item& list);

}  // namespace graphshard::hlo
