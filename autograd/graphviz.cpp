#include "lockstep/autograd/graphviz.h"

#include <unordered_map>

#include "lockstep/autograd/detail/node.h"
#include "lockstep/kernels/detail/check.h"

namespace lockstep::autograd {
namespace {

using detail::Node;

// Within a quoted label, Graphviz acts on quotes, backslashes and HTML entities.
std::string escape_label(std::string_view text) {
  std::string escaped;
  for (const char letter : text) {
    if (letter == '"' || letter == '\\') escaped += '\\';
    escaped += static_cast<unsigned char>(letter) < ' ' ? ' ' : letter;
    if (letter == '&') escaped += "amp;";
  }
  return escaped;
}

std::string draw_node(size_t id, const Node& node, std::string_view name) {
  std::string label = escape_label(name);
  if (!node.is_leaf()) label += (label.empty() ? "" : " = ") + escape_label(node.op);
  return fmt::format("  n{} [label=\"{}\\n{}\"{}];\n", id, label.empty() ? "leaf" : label,
                     to_string(node.shape),
                     node.is_leaf() ? ", shape=ellipse, fillcolor=lightblue" : "");
}

}  // namespace

std::string to_graphviz(const Tensor& output, const NamedTensors& names) {
  const Node* root = detail::node_of(output);
  LOCKSTEP_REQUIRE(root != nullptr,
                   "to_graphviz: the tensor has no graph. Compute it outside NoGrad, from tensors "
                   "that require a gradient");
  std::unordered_map<const Node*, std::string_view> labels;
  for (const auto& [name, tensor] : names) labels.emplace(detail::node_of(tensor), name);

  std::string drawing = "digraph autograd {\n  node [shape=box, style=filled, fillcolor=white];\n";
  // Breadth first, since a graph may be deeper than the stack. A node's id is its place in `found`.
  std::vector<const Node*> found = {root};
  std::unordered_map<const Node*, size_t> ids = {{root, 0}};
  for (size_t id = 0; id < found.size(); ++id) {
    const Node& node = *found[id];
    LOCKSTEP_REQUIRE(node.is_leaf() || node.backward,
                     "to_graphviz: a backward pass has freed the graph at {}. Draw it first",
                     node.op);
    drawing += draw_node(id, node, labels[&node]);
    for (const std::shared_ptr<Node>& input : node.inputs) {
      if (!input) continue;
      const auto [entry, is_new] = ids.emplace(input.get(), found.size());
      if (is_new) found.push_back(input.get());
      drawing += fmt::format("  n{} -> n{};\n", entry->second, id);
    }
  }
  return drawing + "}\n";
}

}  // namespace lockstep::autograd
