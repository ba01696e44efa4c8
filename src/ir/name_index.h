// Finds a graph's nodes by name.
#pragma once

#include <bit>
#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "ir/graph.h"
#include "support/hash.h"
#include "support/huge_pages.h"

namespace graphshard {

// A hash table of node ids with linear probing. A slot takes a third of the room that a general map
// needs, and growing or erasing reads no name: on large graphs, cache misses here are the main cost
// of reading a file and of moving nodes.
class NameIndex {
 public:
  explicit NameIndex(const std::vector<Node*>& nodes_by_id) : nodes_(nodes_by_id), slots_(8) {}

  static uint32_t hash_of(std::string_view name) { return static_cast<uint32_t>(hash_bytes(name)); }

  void reserve(size_t count) {
    if (count * 4 <= slots_.size() * 3) return;
    const std::vector<Slot> old = std::exchange(slots_, {});
    const size_t size = std::bit_ceil(count * 4 / 3 + 1);
    slots_.reserve(size);
    prefer_huge_pages(slots_.data(), size * sizeof(Slot));
    slots_.resize(size);
    for (const Slot slot : old) {
      if (slot.id != kEmpty) slots_[probe(slot.hash, [](Slot) { return false; })] = slot;
    }
  }

  Node* find(std::string_view name) const {
    const Slot slot = slots_[probe_for(name, hash_of(name))];
    return slot.id == kEmpty ? nullptr : nodes_[slot.id];
  }

  // Starts loading the slot that a name will need.
  void prefetch(uint32_t hash) const { __builtin_prefetch(&slots_[wrap(hash)]); }

  // False if the name is in use.
  bool insert(std::string_view name, uint32_t hash, uint32_t id) {
    if (size_ * 4 >= slots_.size() * 3) reserve(size_ + 1);
    Slot& slot = slots_[probe_for(name, hash)];
    if (slot.id != kEmpty) return false;
    slot = {hash, id};
    ++size_;
    return true;
  }

  void erase(uint32_t hash, uint32_t id) {
    size_t hole = probe(hash, [&](Slot slot) { return slot.id == id; });
    if (slots_[hole].id == kEmpty) return;
    // A later slot fills the hole unless its search starts after it.
    for (size_t at = wrap(hole + 1); slots_[at].id != kEmpty; at = wrap(at + 1)) {
      if (wrap(at - slots_[at].hash) < wrap(at - hole)) continue;
      slots_[hole] = slots_[at];
      hole = at;
    }
    slots_[hole] = {};
    --size_;
  }

 private:
  static constexpr uint32_t kEmpty = UINT32_MAX;
  struct Slot {
    uint32_t hash = 0;
    uint32_t id = kEmpty;
  };

  size_t wrap(size_t position) const { return position & (slots_.size() - 1); }

  // The first slot that matches or is empty.
  template <typename Matches>
  size_t probe(uint32_t hash, Matches matches) const {
    size_t at = wrap(hash);
    while (slots_[at].id != kEmpty && !matches(slots_[at])) at = wrap(at + 1);
    return at;
  }
  size_t probe_for(std::string_view name, uint32_t hash) const {
    return probe(hash,
                 [&](Slot slot) { return slot.hash == hash && nodes_[slot.id]->name() == name; });
  }

  const std::vector<Node*>& nodes_;
  std::vector<Slot> slots_;
  size_t size_ = 0;
};

}  // namespace graphshard
