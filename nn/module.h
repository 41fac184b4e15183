#pragma once

#include <memory>
#include <string>
#include <vector>

#include "lockstep/tensor/named_tensors.h"

namespace lockstep::nn {

// What load_state_dict left out, by name.
struct LoadResult {
  std::vector<std::string> missing_keys;     // In the model, and not given.
  std::vector<std::string> unexpected_keys;  // Given, and not in the model.
  std::vector<std::string> misshapen_keys;
};

// Holds parameters, buffers and child modules. It has no virtual forward, so a model takes and
// returns what it likes:
//
//   struct Model : nn::Module {
//     nn::Linear& fc = add<nn::Linear>("fc", 10, 5);
//     Tensor operator()(const Tensor& x) { return relu(fc(x)); }
//   };
class Module {
 public:
  Module() = default;
  virtual ~Module() = default;
  Module(const Module&) = delete;
  Module& operator=(const Module&) = delete;

  // Builds a child. Its name, which may hold dots, prefixes the names of its parameters.
  // Braces cannot be forwarded, so give options their type: Conv2dOptions{.padding = 1}.
  template <class Child, class... Args>
  Child& add(std::string name, Args&&... args) {
    auto child = std::make_unique<Child>(std::forward<Args>(args)...);
    Child& added = *child;
    adopt(std::move(name), std::move(child));
    return added;
  }
  // These return the tensor. To tie weights, use one tensor twice, or register it twice. A
  // view of another parameter, such as its transpose, is refused once the parameters are listed.
  Tensor add_parameter(std::string name, Tensor value);
  Tensor add_buffer(std::string name, Tensor value);

  // A module's own tensors come before its children's, each in order of registration. A tied
  // tensor appears once, under its first name. Frozen parameters are included.
  std::vector<Tensor> parameters() const;
  NamedTensors named_parameters() const;
  NamedTensors named_buffers() const;
  // This module and all within it, each before its children.
  std::vector<Module*> modules();
  // The live parameters and buffers, not copies.
  NamedTensors state_dict() const;
  // Copies the values in. PyTorch's "module." prefix is accepted. Missing, extra and misshapen
  // tensors are listed in one error, and nothing changes. With `strict = false` they are left
  // out and returned; a misshapen one, or no match at all, gets a notice.
  LoadResult load_state_dict(const NamedTensors& state, bool strict = true);

  // Handles stay valid, so an optimizer that was built earlier keeps working.
  void to(Device device);
  void zero_grad();
  void train(bool training = true);
  void eval() { train(false); }
  bool is_training() const { return training_; }

  // This module's dotted name within the outermost one.
  std::string path() const;
  // Grows whenever a child, parameter or buffer is added, here or anywhere within.
  uint64_t revision() const { return revision_; }

 private:
  enum Kinds { kParameters = 1, kBuffers = 2 };
  // The memory that a parameter had to be copied from.
  struct Source {
    Tensor parameter;
    std::weak_ptr<const void> storage;
    const std::byte *begin, *end;
  };
  void adopt(std::string name, std::unique_ptr<Module> child);
  void claim_name(const std::string& name);
  void collect_sources(std::vector<Source>& found) const;
  void require_no_views(const NamedTensors& tensors) const;
  void collect(int kinds, const std::string& prefix, NamedTensors& found) const;
  NamedTensors distinct(int kinds) const;

  NamedTensors parameters_, buffers_;
  std::vector<std::unique_ptr<Module>> children_;
  std::vector<Source> sources_;
  Module* parent_ = nullptr;
  uint64_t revision_ = 0;
  std::string name_;
  bool training_ = true;
};

// A module from one tensor to one tensor.
class Layer : public Module {
 public:
  virtual Tensor operator()(const Tensor& x) = 0;
};

// Layers, applied in turn.
class Sequential : public Layer {
 public:
  template <class Child, class... Args>
  Child& add(std::string name, Args&&... args) {
    Child& added = Module::add<Child>(std::move(name), std::forward<Args>(args)...);
    layers_.push_back(&added);
    return added;
  }
  // Names the layer by its position, as PyTorch does.
  template <class Child, class... Args>
  Child& append(Args&&... args) {
    return add<Child>(std::to_string(layers_.size()), std::forward<Args>(args)...);
  }

  Tensor operator()(const Tensor& x) override;

 private:
  std::vector<Layer*> layers_;
};

}  // namespace lockstep::nn
