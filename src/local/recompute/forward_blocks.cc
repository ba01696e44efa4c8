#include "local/recompute/forward_blocks.h"

#include "local/devices.h"
#include "local/recompute/blocks.h"
#include "local/recompute/prices.h"
#include "ops/traits.h"

namespace graphshard {

int stage_of(const Node& node) { return devices_of(node).place; }

ForwardBlocks::ForwardBlocks(const LocalProgram& program, const Sweep& sweep, const Gates& gates,
                             std::span<const double> in_flight, bool is_for_gpus)
    : program_(program), sweep_(sweep), gates_(gates), is_for_gpus_(is_for_gpus) {
  note_buffers();
  if (buffers_.empty()) return;
  cut(in_flight);
  note_crossings();
  state_needs();
  for (const Node* node : sweep.backward()) {
    if (has_trait(*node, kReadsShape)) continue;
    for (const Value operand : node->inputs()) taken_again_.insert(buffer_of(program, operand));
  }
}

void ForwardBlocks::note_buffers() {
  for (Node* node : sweep_.forward()) {
    for (int r = 0; r < node->num_outputs(); ++r) {
      const Value value = node->output(r);
      const Value buffer = buffer_of(program_, value);
      if (const auto viewed = numbers_.find(buffer); viewed != numbers_.end()) {
        numbers_.emplace(value, size_t{viewed->second});
      } else if (const double bytes = bytes_to_keep(program_, buffer); bytes > 0) {
        numbers_.emplace(value, buffers_.size());
        buffers_.push_back({value, bytes, sweep_.position(*node)});
      }
    }
    for (const Use use : node->uses()) {
      if (use.is_control() || has_trait(*use.user, kReadsShape)) continue;
      if (const auto found = numbers_.find(use.value()); found != numbers_.end())
        note_use(use, buffers_[found->second]);
    }
  }
}

void ForwardBlocks::note_use(Use use, Buffer& buffer) {
  const Node& user = *use.user;
  // What a later turn's copies start from is not computed again in its turn.
  if (is_function_result(user) ||
      (user.has_attr(kRecomputedAttr) && !sweep_.is_forward(user) && !sweep_.is_aside(user))) {
    buffer.is_pinned = true;
  } else if (sweep_.is_forward(user)) {
    buffer.last_read = std::max(buffer.last_read, sweep_.position(user));
  } else if (!gates_.gradient_before(user)) {
    return;
  } else if (devices_of(user) == devices_of(*buffer.value.node)) {
    buffer.is_wanted = true;
    const double scratch = is_for_gpus_ ? 0 : value_or(program_.work, &user).cpu_scratch_bytes;
    buffer.working_bytes = std::max(buffer.working_bytes, 2 * buffer.bytes + scratch);
    wanted_.push_back(use.value());
  } else if (received_.emplace(buffer.value, stage_of(user)).second) {
    fixed_.emplace_back(stage_of(user), buffer.bytes);
  }
}

// No block has the activations of two stages.
void ForwardBlocks::cut(std::span<const double> in_flight) {
  const auto devices = [&](size_t buffer) { return devices_of(*buffers_[buffer].value.node); };
  int begin = 0;
  for (size_t first = 0, last = 0; first < buffers_.size(); first = last) {
    while (last < buffers_.size() && devices(last) == devices(first)) ++last;
    const int end = last < buffers_.size() ? buffers_[last].made : std::ssize(sweep_.forward());
    cut_run(first, last, std::exchange(begin, end), end, in_flight[devices(first).place]);
  }
  // The backward pass begins with the last block, unless other micro-batches come between.
  copied_blocks_ = blocks_.size() - (in_flight[blocks_.back().stage] > 1 ? 0 : 1);
}

void ForwardBlocks::cut_run(size_t first, size_t last, int begin, int end, double in_flight) {
  const DeviceSet devices = devices_of(*buffers_[first].value.node);
  const std::vector<Activation> activations =
      mapped(std::span(buffers_).subspan(first, last - first), [](const Buffer& buffer) {
        return Activation{buffer.made, buffer.last_read, buffer.bytes, buffer.is_wanted,
                          buffer.working_bytes};
      });
  for (const int block_end : ends_of_blocks(activations, begin, end, in_flight)) {
    Block& block = blocks_.emplace_back(Block{{}, devices.place});
    for (; begin < block_end; ++begin) {
      Node* node = sweep_.forward()[begin];
      if (devices_of(*node) == devices) block.nodes.push_back(node);
      block_at_.push_back(static_cast<int>(blocks_.size()) - 1);
    }
  }
}

void ForwardBlocks::note_crossings() {
  for (int b = 0; b < std::ssize(blocks_); ++b) {
    for (const Node* node : blocks_[b].nodes) {
      if (has_trait(*node, kReadsShape)) continue;
      for (const Value input : node->inputs()) {
        const auto found = numbers_.find(input);
        if (found == numbers_.end() || block_at_[buffers_[found->second].made] == b) continue;
        int& reader = buffers_[found->second].reader;
        reader = reader == kNone || reader == b ? b : kSeveral;
        if (block_at_[sweep_.position(*input.node)] != b) blocks_[b].charged.push_back(input);
      }
    }
  }
}

// A tensor that crosses is kept if the backward pass wants it. Otherwise its reader decides.
void ForwardBlocks::state_needs() {
  for (Buffer& buffer : buffers_) {
    const int block = block_at_[buffer.made];
    const auto is_copied = [&](int reader) {
      return reader == kSeveral ||
             (reader != kNone && blocks_[reader].stage == blocks_[block].stage);
    };
    buffer.is_pinned |= buffer.is_wanted && is_copied(buffer.reader);
    if (!buffer.is_pinned) continue;
    blocks_[block].kept_anyway.push_back(buffer.value);
    if (buffer.is_wanted) fixed_.emplace_back(blocks_[block].stage, buffer.bytes);
  }
  for (const Value value : wanted_)
    blocks_[block_at_[buffers_[numbers_.at(value)].made]].wanted.push_back(value);
  for (Block& block : blocks_) {
    std::erase_if(block.charged, [&](Value value) {
      const Buffer& buffer = buffers_[numbers_.at(value)];
      return buffer.is_pinned || buffer.reader == kSeveral ||
             received_.contains({buffer.value, block.stage});
    });
  }
}

// A product that no gradient passes. A frozen network would be run twice to save its last tensor.
bool ForwardBlocks::is_frozen(const Node& node) const {
  const auto is_taken_again = [&](Value operand) {
    return taken_again_.contains(buffer_of(program_, operand));
  };
  return is_contraction(node) && std::ranges::none_of(node.inputs(), is_taken_again);
}

void ForwardBlocks::add_to(Budget& budget, Ladders& ladders) {
  for (const auto& [stage, bytes] : fixed_) budget.add_fixed(stage, bytes);
  for (size_t b = 0; b < blocks_.size(); ++b) {
    Block& block = blocks_[b];
    const auto stays = [&](const Node* node) { return is_frozen(*node); };
    for (Node* product : filtered(block.nodes, stays)) block.charged.push_back(product->output());
    std::erase_if(block.nodes, stays);
    CutProblem problem(program_, block.nodes, block.wanted, block.kept_anyway, block.charged);
    if (b < copied_blocks_) {
      block.number = budget.add_block(block.stage, ladders.of(std::move(problem)));
    } else {
      budget.add_fixed(block.stage, problem.solve(0).kept_bytes);
    }
  }
}

absl::flat_hash_map<const Node*, size_t> ForwardBlocks::chosen(
    std::span<const CutProblem::Answer* const> answers) const {
  absl::flat_hash_map<const Node*, size_t> nodes;
  for (const Block& block : std::span(blocks_).first(copied_blocks_)) {
    for (size_t place = 0; place < block.nodes.size(); ++place) {
      if (answers[block.number]->is_copied[place]) nodes[block.nodes[place]] = block.number;
    }
  }
  return nodes;
}

}  // namespace graphshard
