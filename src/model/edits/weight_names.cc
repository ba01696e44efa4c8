#include "model/edits/weight_names.h"

#include "support/error.h"
#include "support/lists.h"
#include "support/text.h"

namespace graphshard {
namespace {

std::string plain_name(std::string name) {
  if (name.ends_with(":0")) name.resize(name.size() - 2);
  std::ranges::replace(name, '/', '.');
  return name;
}

std::vector<std::string> between_stars(std::string_view text) {
  return mapped(split(trim(text), '*'), [](std::string_view piece) { return std::string(piece); });
}

// What each star stands for: as little as it can.
std::optional<std::vector<std::string_view>> stars_in(std::string_view name,
                                                      const std::vector<std::string>& pieces) {
  std::vector<std::string_view> stars;
  if (pieces.size() == 1) return name == pieces[0] ? std::optional(stars) : std::nullopt;
  if (!name.starts_with(pieces[0])) return std::nullopt;
  name.remove_prefix(pieces[0].size());
  if (!name.ends_with(pieces.back())) return std::nullopt;
  name.remove_suffix(pieces.back().size());
  for (size_t i = 1; i + 1 < pieces.size(); ++i) {
    const size_t at = name.find(pieces[i]);
    if (at == std::string_view::npos) return std::nullopt;
    stars.push_back(name.substr(0, at));
    name.remove_prefix(at + pieces[i].size());
  }
  stars.push_back(name);
  return stars;
}

}  // namespace

WeightNames::WeightNames(const StoredWeights& weights, std::span<const std::string> rules)
    : weights_(weights) {
  for (const auto& [name, weight] : weights) by_plain_name_.emplace(plain_name(name), name);
  for (const std::string_view text : rules) {
    const size_t equals = text.rfind('=');
    rules_.push_back({std::string(text), between_stars(text.substr(0, equals)),
                      between_stars(text.substr(equals + 1))});
    if (equals == std::string_view::npos || rules_.back().to.size() > rules_.back().from.size()) {
      fail_usage(
          "the weight name '{}' cannot be read: write it as VARIABLE=TENSOR, such as "
          "'layer_*/kernel=h.*.weight.T', with no more stars in the second",
          text);
    }
  }
}

std::optional<WeightNames::Match> WeightNames::find(std::span<const std::string> names) {
  const auto named = [&](const std::string& name) -> Match {
    if (weights_.contains(name)) return {name, &weights_.at(name)};
    const auto [first, end] = by_plain_name_.equal_range(plain_name(name));
    if (first == end || std::next(first) != end) return {name};
    return {first->second, &weights_.at(first->second)};
  };
  std::optional<Match> match;
  for (Rule& rule : rules_) {
    for (const std::string& name : names) {
      const auto stars = stars_in(name, rule.from);
      if (!stars) continue;
      rule.is_used = true;
      std::string wanted = rule.to[0];
      for (size_t i = 1; i < rule.to.size(); ++i) wanted.append((*stars)[i - 1]).append(rule.to[i]);
      const bool is_transposed = wanted.ends_with(".T") && !weights_.contains(wanted);
      match = named(wanted.substr(0, wanted.size() - (is_transposed ? 2 : 0)));
      match->is_transposed = is_transposed;
      if (match->weight != nullptr) break;
    }
  }
  for (size_t i = 0; !match && i < names.size(); ++i) {
    if (Match own = named(names[i]); own.weight != nullptr) match = std::move(own);
  }
  return match;
}

std::vector<std::string> WeightNames::unused_rules() const {
  return mapped(filtered(rules_, [](const Rule& rule) { return !rule.is_used; }), &Rule::text);
}

}  // namespace graphshard
