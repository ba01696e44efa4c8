#pragma once

#include "backend/backend.h"
#include "cost/compared_plan.h"
#include "cost/estimate.h"
#include "graphshard/shard.h"
#include "model/model.h"

namespace graphshard {

// "all-reduce", for `_AllReduce`.
std::string_view collective_kind(std::string_view op);

// Fills in what the summary says of devices, variables and stages.
void summarize_program(const LocalProgram& program, const Target& target, ShardSummary& summary);

void summarize_collectives(const std::string& signature,
                           const std::vector<EmittedCollective>& collectives,
                           const LocalProgram& program, ShardSummary& summary);

// The same without a back end. It knows of micro-batches and stages.
void summarize_collectives(const std::string& signature, const Estimate& estimate,
                           const LocalProgram& program, ShardSummary& summary);

// `seconds_at_peak` is that of cost/model_work.h.
void summarize_estimate(const std::string& signature, const Estimate& estimate,
                        double seconds_at_peak, const Hardware& hardware, ShardSummary& summary);

// `entry` numbers it in the local program, and `global` is its function before partitioning.
void summarize_barriers(const std::string& signature, const LocalProgram& program, int entry,
                        Function& global, const Estimate& estimate, ShardSummary& summary);

// After the estimates of all signatures.
void summarize_comparison(const std::vector<ComparedPlan>& plans, const Hardware& hardware,
                          ShardSummary& summary);

// The lines of Python that load `model` from `path`.
std::string loading_code(const Model& model, const std::string& path, ModelFormat format,
                         const Target& target, const std::string& cluster_file = "");
std::string stablehlo_loading_code(const std::string& path);

}  // namespace graphshard
