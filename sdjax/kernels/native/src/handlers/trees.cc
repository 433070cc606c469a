// Tree ensembles.
#include "call.h"

namespace sdjax {
namespace {

void run_tree_leaves(const Call& call) {
  const auto [rows, features, trees, nodes] = call.integers<4>("sizes");
  require(features > 0 && nodes > 0, "trees", "need features and nodes");
  const Forest f{rows,
                 features,
                 trees,
                 nodes,
                 call.input(0, "x", product({rows, features})),
                 call.input(1, "the thresholds", nodes),
                 call.input<std::int32_t>(2, "the nodes", product({nodes, 4})),
                 call.input<std::int32_t>(3, "the roots", trees),
                 Call::dense<std::int32_t>(call.result, "the result", product({trees, rows}))};
  if (!call.is_empty()) tree_leaves(call.pool, f);
}

void run_sum_leaves(const Call& call) {
  const auto [rows, trees, leaves, targets] = call.integers<4>("sizes");
  const LeafSum p{rows,
                  trees,
                  leaves,
                  targets,
                  call.input<std::int32_t>(0, "the leaves", product({trees, rows})),
                  call.input(1, "the scores", product({leaves, targets})),
                  call.output(product({rows, targets}))};
  if (!call.is_empty()) sum_leaves(call.pool, p);
}

}  // namespace

const Handlers kTreeHandlers = {
    {"tree_leaves", run_tree_leaves},
    {"sum_leaves", run_sum_leaves},
};

}  // namespace sdjax
