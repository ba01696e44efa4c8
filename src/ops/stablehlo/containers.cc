// Tensor lists, optionals, TensorArrays and stacks. The last two are lists in a slot.
#include "ops/stablehlo/lists.h"
#include "stablehlo/uneven.h"

namespace graphshard::hlo {
namespace {

Item list_in(Op& c, int operand) {
  Item list = c.item(operand);
  if (list.is(Item::Kind::kHandle)) list = c.state(list.slot);
  if (!list.is(Item::Kind::kList)) invalid("it reads a list that was never made");
  return list;
}

ByLane<Literal> stated_shape(Op& c, int operand) {
  const Tensor shape = c[operand];
  if (shape.rank() != 1) return {};
  return shape.known ? shape.known : ByLane<Literal>({Literal(shape.size())});
}

ByLane<Literal> stated_shape(AttrValue shape) {
  const std::optional<Shape> dims = shape.shape().dims;
  return dims ? ByLane<Literal>({Literal(dims->begin(), dims->end())}) : ByLane<Literal>();
}

Item new_list(Op& c, int64_t length, ByLane<Literal> declared) {
  if (length < 0) invalid("a list cannot have {} elements", length);
  Item list = Item::list(c.code.integer(length), length);
  list.declared = std::move(declared);
  return list;
}

// Elements that were never written are zeros.
Item readable(Op& c, Item list, const ByLane<Literal>& shape = {}) {
  for (const ByLane<Literal>& each : {shape, ByLane<Literal>(list.declared)}) {
    if (!list.parts[0].is(Item::Kind::kAbsent)) break;
    const DataType type = c.attr(c.attr("dtype").present() ? "dtype" : "element_dtype").type();
    Item zeros = zeros_of_shape(c.code, each, type);
    zeros.tensor.known = {};
    list = prepared_for(std::move(list), zeros);
  }
  return list;
}

void require_within(Op& c, const Item& list, X indices) {
  c.require((indices >= 0) & (indices < list.tensor), "an index lies outside the list");
}

// Where the run gives the place, the list may grow by one.
Item grown(Op& c, Item list, X index) {
  const bool is_foreseen = is_known(index) && index.known.is_uniform();
  const Tensor last = reduce("maximum", index, span_of(0, index.rank()));
  list.longest =
      is_foreseen ? std::max(list.longest, integers_of(last)[0] + 1) : list.longest + index.size();
  list.tensor = maximum(list.tensor, last + 1);
  list = with_capacity(list, std::max(list.capacity, list.longest));
  c.require(list.tensor <= list.capacity, "XLA needs this list to grow by one element at a time");
  return list;
}

// For a list whose other elements may still be zeros.
Item unknown(const Item& element) {
  return with_each_tensor(element, [](Tensor x, int) {
    x.known = {};
    return x;
  });
}

// All the TensorArrays or stacks that one node makes have one slot, so only the last can be kept.
Item storable(Op& c, Item element) {
  if (element.is(Item::Kind::kHandle) && !c.outlives_call(element.slot)) {
    unsupported(
        "a TensorArray or a stack would outlive the micro-batch or the iteration that made it");
  }
  for (const Item& part : element.parts) storable(c, part);
  return element;
}

Item set_element(Op& c, const Item& list, X index, const Item& element) {
  require_within(c, list, index);
  return with_element(list, index, list.is_by_micro_batch ? element : unknown(element));
}

Item pushed(Item list, Item element) {
  if (list.longest > 0 && list.parts[0].is(Item::Kind::kAbsent)) element = unknown(element);
  const Tensor place = list.tensor;
  list.tensor = place + 1;
  ++list.longest;
  return with_element(with_capacity(list, std::max(list.capacity, list.longest)), place, element);
}

Items popped(Op& c, Item list) {
  c.require(list.tensor > 0, "it takes from an empty list");
  list.tensor = list.tensor - 1;
  return {list, element_at(list, list.tensor)};
}

Items element_shape(Op& c) {
  const Item list = list_in(c, 0);
  X all = list.parts[0].tensor;
  if (list.parts[0].is(Item::Kind::kTensor)) {
    return {convert(by_lane(c.code, {all.rank() - 1},
                            [&](int lane) {
                              return all.unpadded ? all.unpadded.at(lane) : part_of(all.shape, 1);
                            }),
                    c.type())};
  }
  if (!list.declared) return {c.code.integer(-1, c.type())};
  return {convert(by_lane(c.code, {std::ssize(list.declared.at(c.code.lanes()[0]))},
                          [&](int lane) {
                            return mapped(list.declared.at(lane),
                                          [](Element size) { return size.value_or(-1); });
                          }),
                  c.type())};
}

Items resize_list(Op& c) {
  Item list = list_in(c, 0);
  list.longest = c.integer(1);
  const int64_t kept = std::min(integers_of(list.tensor)[0], list.longest);
  list.tensor = c[1];
  return {with_capacity(with_capacity(list, kept), list.longest)};
}

Items scatter_into_list(Op& c, Item list, int rows) {
  const Tensor indices = c[rows + 1];
  if (is_known(indices) || list.capacity == 0) list = grown(c, list, indices);
  require_within(c, list, indices);
  return {with_rows(list, indices, c.item(rows).tensor)};
}

Items optional_of(Op& c) {
  Item made(c.code.integer(c.size() > 0, DataType::kBool));
  made.kind = Item::Kind::kOptional;
  made.parts = mapped(span_of(0, c.size()), [&](int i) { return c.item(i); });
  return {made};
}

Items optional_value(Op& c) {
  const Item optional = c.item(0);
  if (std::ssize(optional.parts) < c.node.num_outputs()) invalid("the optional has no value");
  c.require(optional.tensor, "the optional has no value");
  return {optional.parts.begin(), optional.parts.begin() + c.node.num_outputs()};
}

Item zeroed(Item container) {
  for (Item& part : container.parts) {
    if (part.is(Item::Kind::kTensor)) {
      const ByLane<Shape> shapes = part.tensor.unpadded;
      part.tensor = bare(like(part.tensor, 0));
      part.tensor.unpadded = shapes;
    }
    part = zeroed(std::move(part));
  }
  return container;
}

// The two have one form.
Item added(Item a, const Item& b) {
  if (!a.has_tensor()) return a;
  const bool is_sum = a.is(Item::Kind::kTensor);
  a.tensor.id = binary(is_sum ? "add" : "maximum", bare(a.tensor), bare(b.tensor)).id;
  if (is_sum) a.tensor.known = {};
  for (size_t p = 0; p < a.parts.size(); ++p) a.parts[p] = added(a.parts[p], b.parts[p]);
  return a;
}

// A TensorArray's gradients are further parts of its list. This has the handle's part first.
Item array_in(Op& c) {
  Item list = list_in(c, 0);
  const int part = c.item(0).part;
  if (part == 0) return list;
  list.parts.resize(std::max<size_t>(list.parts.size(), part + 1));
  if (list.parts[part].is(Item::Kind::kAbsent)) list.parts[part] = zeroed(list).parts[0];
  std::swap(list.parts[0], list.parts[part]);
  return list;
}

Item flow(Op& c) { return c.code.number(0, DataType::kFloat); }

Items store_array(Op& c, Item list) {
  std::swap(list.parts[0], list.parts[c.item(0).part]);
  c.set_state(c.slot(0), std::move(list));
  return {flow(c)};
}

Items new_array(Op& c) {
  Item list = new_list(c, c.integer(0), stated_shape(c.attr("element_shape")));
  list.grows = c.flag("dynamic_size");
  c.set_state(c.own_slot(), list);
  return {Item::handle(c.own_slot()), flow(c)};
}

// A gradient's writes add up.
Items write_rows(Op& c, X indices, X rows) {
  Item list = array_in(c);
  const bool is_gradient = c.item(0).part > 0;
  if (list.grows && !is_gradient) list = grown(c, list, indices);
  require_within(c, list, indices);
  return store_array(c, with_rows(list, indices, rows, is_gradient ? "add" : ""));
}

Items write_array(Op& c) {
  X x = c.item(2).tensor;
  Tensor row = expand(bare(x), 0);
  if (x.unpadded)
    row.unpadded =
        ByLane<Shape>::of(c.code.lanes(), [&](int lane) { return Shape{1} + x.shape_at(lane); });
  return write_rows(c, flatten(c[1]), row);
}

Items read_rows(Op& c, const Item& list) {
  require_within(c, list, c[1]);
  if (c.node.op().ends_with("Gather") || c.node.op().ends_with("GatherV3"))
    return {rows_at(list, c[1])};
  return {element_at(list, c[1])};
}

Items push_on_stack(Op& c) {
  c.set_state(c.slot(0), pushed(list_in(c, 0), storable(c, c.item(1))));
  return {c.item(1)};
}

Items pop_from_stack(Op& c) {
  const Items both = popped(c, list_in(c, 0));
  c.set_state(c.slot(0), both[0]);
  return {both[1]};
}

}  // namespace

Items zeros_like_container(Op& c) { return {zeroed(c.item(0))}; }

Items add_containers(Op& c) {
  Item total = c.item(0);
  for (int i = 1; i < c.size(); ++i) {
    const Item term = c.item(i);
    const Item form = common_form(c.code, {{&total, &c.code.lanes()}, {&term, &c.code.lanes()}});
    total = added(conformed(total, form), conformed(term, form));
  }
  return {total};
}

Translations container_translations() {
  return {
      {"EmptyTensorList", +[](Op& c) -> Items { return {new_list(c, 0, stated_shape(c, 0))}; }},
      {"TensorListReserve",
       +[](Op& c) -> Items { return {new_list(c, c.integer(1), stated_shape(c, 0))}; }},
      {"TensorListFromTensor", +[](Op& c) -> Items { return {list_of_rows(c.item(0).tensor)}; }},
      {"TensorListLength TensorArraySizeV3",
       +[](Op& c) -> Items { return {list_in(c, 0).tensor}; }},
      {"TensorListElementShape", element_shape},
      {"TensorListResize", resize_list},
      {"TensorListGetItem TensorListGather",
       +[](Op& c) { return read_rows(c, readable(c, list_in(c, 0), stated_shape(c, 2))); }},
      {"TensorListSetItem",
       +[](Op& c) -> Items {
         const bool grows = c.flag("resize_if_index_out_of_bounds");
         return {set_element(c, grows ? grown(c, list_in(c, 0), c[1]) : list_in(c, 0), c[1],
                             storable(c, c.item(2)))};
       }},
      {"TensorListPushBack",
       +[](Op& c) -> Items { return {pushed(list_in(c, 0), storable(c, c.item(1)))}; }},
      {"TensorListPopBack",
       +[](Op& c) { return popped(c, readable(c, list_in(c, 0), stated_shape(c, 1))); }},
      {"TensorListStack",
       +[](Op& c) -> Items {
         return {stacked(c, readable(c, list_in(c, 0), stated_shape(c, 1)))};
       }},
      {"TensorListConcat TensorListConcatV2",
       +[](Op& c) { return concatenated(c, readable(c, list_in(c, 0))); }},
      {"TensorListScatter TensorListScatterV2",
       +[](Op& c) {
         return scatter_into_list(
             c, new_list(c, c.size() > 3 ? std::max<int64_t>(c.integer(3), 0) : 0, {}), 0);
       }},
      {"TensorListScatterIntoExistingList",
       +[](Op& c) { return scatter_into_list(c, list_in(c, 0), 1); }},

      {"OptionalFromValue OptionalNone", optional_of},
      {"OptionalHasValue", +[](Op& c) -> Items { return {c.item(0).tensor}; }},
      {"OptionalGetValue", optional_value},

      {"TensorArrayV3", new_array},
      {"TensorArrayGradV3",
       +[](Op& c) -> Items {
         return {Item::handle(c.slot(0), c.gradient_number(c.attr("source").string())), flow(c)};
       }},
      {"TensorArrayWriteV3", write_array},
      {"TensorArrayScatterV3", +[](Op& c) { return write_rows(c, c[1], c.item(2).tensor); }},
      {"TensorArrayReadV3 TensorArrayGatherV3",
       +[](Op& c) {
         return read_rows(c, readable(c, array_in(c), stated_shape(c.attr("element_shape"))));
       }},
      {"TensorArrayConcatV3", +[](Op& c) { return concatenated(c, readable(c, array_in(c))); }},
      {"StackV2",
       +[](Op& c) -> Items {
         c.set_state(c.own_slot(), new_list(c, 0, {}));
         return {Item::handle(c.own_slot())};
       }},
      {"StackPushV2", push_on_stack},
      {"StackPopV2", pop_from_stack},
      {"TensorArrayCloseV3 StackCloseV2", +[](Op&) {}},
  };
}

}  // namespace graphshard::hlo
