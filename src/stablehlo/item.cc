#include "stablehlo/item.h"

#include "support/lists.h"

namespace graphshard::hlo {
namespace {

Shape own_shape(X x, int lane, int depth) {
  return x.unpadded ? x.unpadded.at(lane) : part_of(x.shape, depth);
}

bool is_plain(X x) { return !x.unpadded && (!x.known || x.known.is_uniform()); }

[[noreturn]] void refuse_shapes(const Shape& a, const Shape& b) {
  unsupported("the run decides whether a shape is {} or {}", shape_text(a), shape_text(b));
}

Literal agreed(Literal a, const Literal& b) {
  if (a.size() != b.size()) return {};
  for (size_t i = 0; i < a.size(); ++i) a[i] = a[i] == b[i] ? a[i] : std::nullopt;
  return a;
}

Tensor common_tensor(Code& code, const std::vector<Offer>& offers, int depth) {
  X first = offers[0].item->tensor;
  Shape shape = first.shape;
  bool is_simple = true;
  for (const Offer& offer : offers) {
    X x = offer.item->tensor;
    if (x.rank() != first.rank() || x.type != first.type) refuse_shapes(first.shape, x.shape);
    for (int d = 0; d < x.rank(); ++d) shape[d] = std::max(shape[d], x.shape[d]);
    is_simple &= is_plain(x) && x.known == first.known &&
                 part_of(x.shape, depth) == part_of(first.shape, depth);
  }
  Tensor form = code.fresh(first.type, shape);
  if (is_simple) {
    form.known = first.known;
    return form;
  }
  const Shape padded = part_of(shape, depth);
  std::map<int, std::pair<Shape, Literal>> lanes;
  for (const Offer& offer : offers) {
    X x = offer.item->tensor;
    for (const int lane : *offer.lanes) {
      const Shape own = own_shape(x, lane, depth);
      const Literal known = x.known ? x.known.at(lane) : Literal();
      const auto [earlier, is_new] = lanes.try_emplace(lane, own, known);
      if (earlier->second.first != own) refuse_shapes(earlier->second.first, own);
      if (!is_new) earlier->second.second = agreed(earlier->second.second, known);
    }
  }
  // A lane without an offer never reads it.
  const auto of_lane = [&](int lane) -> auto& {
    return (lanes.contains(lane) ? lanes.find(lane) : lanes.begin())->second;
  };
  form.unpadded = ByLane<Shape>::of(code.lanes(), [&](int lane) { return of_lane(lane).first; });
  if (form.unpadded.is_uniform() && form.unpadded.at(0) == padded) form.unpadded = {};
  const auto knows_some = [](const auto& lane) {
    return std::ranges::any_of(lane.second.second, &Element::has_value);
  };
  if (std::ranges::any_of(lanes, knows_some)) {
    form.known = ByLane<Literal>::of(code.lanes(), [&](int lane) {
      auto [own, known] = of_lane(lane);
      known.resize(product(own));
      return known;
    });
  }
  return form;
}

}  // namespace

Item Item::handle(int slot, int part) {
  Item made;
  made.kind = Kind::kHandle;
  made.slot = slot;
  made.part = part;
  return made;
}

Item Item::list(Tensor length, int64_t capacity) { return list(std::move(length), capacity, {}); }

Item Item::list(Tensor length, int64_t capacity, Item elements) {
  Item made(std::move(length));
  made.kind = Kind::kList;
  made.capacity = made.longest = capacity;
  made.parts = {std::move(elements)};
  return made;
}

Item with_each_tensor(Item item, const std::function<Tensor(X, int)>& change, int depth) {
  if (item.has_tensor()) item.tensor = change(item.tensor, depth);
  for (Item& part : item.parts)
    part = with_each_tensor(std::move(part), change, depth + (item.is(Item::Kind::kList) ? 1 : 0));
  return item;
}

Tensors tensors_in(const Items& items) {
  Tensors tensors;
  for (const Item& item : items)
    with_each_tensor(item, [&](X x, int) { return tensors.emplace_back(x); });
  return tensors;
}

Tensor unpadded(X x) {
  if (!x.unpadded) return x;
  Tensor padded = x;
  padded.known = {};
  padded.unpadded = {};
  Tensor own = slice(padded, Shape(x.rank()), x.unpadded.of_all(x.code->lanes()));
  if (x.known) own.known = x.known;
  return own;
}

Item common_form(Code& code, const std::vector<Offer>& offers, int depth) {
  const auto is_present = [](Offer offer) { return !offer.item->is(Item::Kind::kAbsent); };
  std::vector<Offer> present = filtered(offers, is_present);
  if (!std::ranges::all_of(present, [](Offer offer) { return offer.item->is_stand_in; }))
    std::erase_if(present, [](Offer offer) { return offer.item->is_stand_in; });
  if (present.empty()) return {};
  if (present[0].item->is_stand_in) present.resize(1);
  Item form = *present[0].item;
  for (const Offer& offer : present) {
    const Item& item = *offer.item;
    if (item.kind != form.kind || item.slot != form.slot || item.part != form.part)
      unsupported("the run decides which variable or container a value is");
    form.capacity = std::max(form.capacity, item.capacity);
    form.may_be_shorter |= item.may_be_shorter;
    form.is_by_micro_batch |= item.is_by_micro_batch;
    form.longest = std::max(form.longest, item.longest);
    form.parts.resize(std::max(form.parts.size(), item.parts.size()));
  }
  if (form.has_tensor()) form.tensor = common_tensor(code, present, depth);
  const bool is_list = form.is(Item::Kind::kList);
  for (size_t p = 0; p < form.parts.size(); ++p) {
    std::vector<Offer> parts;
    for (const Offer& offer : present) {
      if (p < offer.item->parts.size()) parts.push_back({&offer.item->parts[p], offer.lanes});
    }
    form.parts[p] = common_form(code, parts, depth + (is_list ? 1 : 0));
    if (!is_list) continue;
    form.parts[p] = with_each_tensor(std::move(form.parts[p]), [&](Tensor x, int) {
      x.shape[depth] = form.capacity;
      return x;
    });
  }
  return form;
}

bool is_same_form(const Item& a, const Item& b) {
  const auto traits = [](const Item& x) {
    return std::tie(x.kind, x.capacity, x.may_be_shorter, x.is_stand_in, x.tensor.shape,
                    x.tensor.known, x.tensor.unpadded);
  };
  return traits(a) == traits(b) && std::ranges::equal(a.parts, b.parts, is_same_form);
}

Item conformed(const Item& item, const Item& form) {
  Item made = form;
  const bool is_lacking =
      item.kind != form.kind || (item.is_stand_in && item.tensor.shape != form.tensor.shape);
  if (form.has_tensor()) {
    Tensor bare = item.tensor;
    bare.known = {};
    made.tensor.id = (is_lacking ? like(form.tensor, 0) : pad_to(bare, form.tensor.shape)).id;
  }
  for (size_t p = 0; p < form.parts.size(); ++p)
    made.parts[p] = conformed(p < item.parts.size() ? item.parts[p] : Item(), form.parts[p]);
  return made;
}

Item renamed(const Item& form) {
  return with_each_tensor(form, [](Tensor x, int) {
    x.id = x.code->fresh(x.type, x.shape).id;
    x.held = nullptr;
    return x;
  });
}

}  // namespace graphshard::hlo
