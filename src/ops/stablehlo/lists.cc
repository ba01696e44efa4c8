#include "ops/stablehlo/lists.h"

#include "stablehlo/uneven.h"

namespace graphshard::hlo {
namespace {

// `x` has statements for the rows of `like`, which has the elements' shapes.
Tensor with_leading(Tensor x, X like) {
  const Shape leading = part_of(x.shape, 0, x.rank() - like.rank() + 1);
  if (like.unpadded)
    x.unpadded = ByLane<Shape>::of(x.code->lanes(),
                                   [&](int lane) { return leading + like.unpadded.at(lane); });
  return x;
}

X tensors_of(const Item& list) {
  if (list.parts[0].is(Item::Kind::kAbsent)) invalid("the shape of the list's elements is unknown");
  if (!list.parts[0].is(Item::Kind::kTensor)) unsupported("the list's elements are no tensors");
  return list.parts[0].tensor;
}

Item as_only_element(const Item& element) {
  if (element.is(Item::Kind::kHandle)) unsupported("a list holds a resource");
  return with_each_tensor(element, [](Tensor x, int) {
    x.shape.insert(x.shape.begin(), 1);
    return x;
  });
}

Item with_form(Item list, const Item& elements) {
  Code& code = *list.tensor.code;
  const Item other = Item::list(list.tensor, 0, elements);
  Item form = common_form(code, {{&list, &code.lanes()}, {&other, &code.lanes()}});
  list.parts[0] = conformed(list.parts[0], form.parts[0]);
  return list;
}

template <typename Each>
ByLane<Each> at_micro_batch(const ByLane<Each>& all, X index, int64_t count) {
  if (!all || all.is_uniform()) return all;
  if (!is_known(index)) unsupported("the run decides which micro-batch's value it takes");
  return ByLane<Each>::of(index.code->lanes(), [&](int lane) {
    return all.at(lane - lane % count + index.known.at(lane)[0].value_or(0));
  });
}

}  // namespace

Item zeros_of_shape(Code& code, const ByLane<Literal>& shape, DataType type) {
  if (!shape || !is_supported(type)) return {};
  const auto sizes = ByLane<Shape>::of(code.lanes(), [&](int lane) {
    return mapped(shape.at(lane), [](Element size) { return size.value_or(-1); });
  });
  const Shape largest = largest_shape(sizes, code.lanes());
  if (is_one_of(-1, largest)) return {};
  return padded_for(full(code, largest, 0, type), sizes);
}

Item with_capacity(Item list, int64_t capacity) {
  list.capacity = capacity;
  list.parts[0] = with_each_tensor(list.parts[0], [&](Tensor x, int) {
    x.id = pad_to(bare(x), with_size(x.shape, 0, capacity)).id;
    x.shape[0] = capacity;
    return x;
  });
  return list;
}

Item prepared_for(Item list, const Item& element) {
  return with_form(std::move(list), as_only_element(element));
}

Item element_at(const Item& list, X index) {
  return with_each_tensor(list.parts[0], [&](Tensor x, int) {
    const Shape shape = part_of(x.shape, 1);
    const Tensor begin = pad_to(flatten(index), {x.rank()});
    x.id = (x.size() == 0 ? full(*x.code, shape, 0, x.type)
                          : reshape(dynamic_slice(bare(x), begin, with_size(x.shape, 0, 1)), shape))
               .id;
    x.shape = shape;
    if (list.is_by_micro_batch) {
      x.known = at_micro_batch(x.known, index, list.capacity);
      x.unpadded = at_micro_batch(x.unpadded, index, list.capacity);
    }
    return x;
  });
}

Item with_element(Item list, X index, const Item& element) {
  list = prepared_for(std::move(list), element);
  if (list.capacity == 0) return list;
  const Item form = with_each_tensor(list.parts[0], [](Tensor x, int) {
    x.shape.erase(x.shape.begin());
    return x;
  });
  const Tensors values = tensors_in({conformed(element, form)});
  auto value = values.begin();
  list.parts[0] = with_each_tensor(list.parts[0], [&](Tensor x, int) {
    x.id =
        dynamic_update(bare(x), expand(bare(*value++), 0), pad_to(flatten(index), {x.rank()})).id;
    return x;
  });
  return list;
}

Item list_of_rows(X x) {
  const Lanes& lanes = x.code->lanes();
  const int64_t count = x.dim(0);
  Tensor rows = bare(x);
  if (x.unpadded) {
    if (std::ranges::any_of(lanes, [&](int lane) { return x.shape_at(lane)[0] != count; }))
      unsupported("the devices' lists would differ in length");
    rows.unpadded =
        ByLane<Shape>::of(lanes, [&](int lane) { return part_of(x.shape_at(lane), 1); });
  }
  return Item::list(x.code->integer(count), count, rows);
}

Tensor rows_at(const Item& list, X indices) {
  return with_leading(take(bare(tensors_of(list)), indices), tensors_of(list));
}

Item with_rows(Item list, X indices, X rows, std::string_view op) {
  const Item given = list_of_rows(rows);
  list = with_form(std::move(list), given.parts[0]);
  Tensor& all = list.parts[0].tensor;
  all.known = {};
  all.id = scatter(bare(all), expand(indices, 1),
                   pad_to(bare(rows), with_size(all.shape, 0, given.capacity)), op)
               .id;
  return list;
}

Tensor stacked(Op& c, const Item& list) {
  if (!is_known(list.tensor) && list.may_be_shorter)
    unsupported("a list's length depends on the values of tensors");
  const int64_t length = is_known(list.tensor) ? integers_of(list.tensor)[0] : list.longest;
  c.require(equal(list.tensor, length),
            fmt::format("XLA needs this list to have {} elements in each run", length));
  return with_leading(slice_along(bare(tensors_of(list)), 0, 0, length), tensors_of(list));
}

Items concatenated(Op& c, const Item& list) {
  const Tensor pieces = bare(stacked(c, list));
  const int64_t count = pieces.shape[0];
  X all = tensors_of(list);
  const auto lane_of = [&](int lane, int64_t piece) -> int {
    return list.is_by_micro_batch ? lane - lane % count + piece : lane;
  };
  const auto piece_shape = [&](int lane, int64_t piece) {
    return all.unpadded ? all.unpadded.at(lane_of(lane, piece)) : part_of(all.shape, 1);
  };
  const Item lengths = convert(by_lane(c.code, {count},
                                       [&](int lane) {
                                         return mapped(span_of(0, count), [&](int64_t piece) {
                                           return piece_shape(lane, piece).at(0);
                                         });
                                       }),
                               DataType::kInt64);
  Tensor joined =
      joined_pieces(reshape(pieces, with_size(part_of(pieces.shape, 1), 0, count * pieces.dim(1))),
                    0, count, piece_shape);
  joined.known = joined_literals(all, count, lane_of);
  return {joined, lengths};
}

}  // namespace graphshard::hlo
