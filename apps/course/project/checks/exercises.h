#pragma once

// What the exercises ask for. The pages in exercises/ say what each function must do.

#include <lockstep/autograd/ops.h>
#include <lockstep/tensor/safetensors.h>

#include <bit>
#include <iostream>

#include "checks/ranks.h"

namespace course {

// Stands where your code goes.
[[noreturn]] void blank(CallSite site = CallSite::here());

// 1. A backward function
struct LayerGradients {
  Tensor x, weight, bias;
};
Tensor layer_forward(const Tensor& x, const Tensor& weight, const Tensor& bias);
LayerGradients layer_backward(const Tensor& x, const Tensor& weight, const Tensor& bias,
                              const Tensor& dy);

// 2. A tape
struct Input {
  int node;      // A place on the tape.
  double slope;  // d result / d input
};
struct Node {
  double value;
  std::vector<Input> inputs;
};
using Tape = std::vector<Node>;
int variable(Tape& tape, double value);
int add(Tape& tape, int a, int b);
int multiply(Tape& tape, int a, int b);
std::vector<double> backward(const Tape& tape, int output);

// 3. Sharing out a batch
struct Share {
  int64_t begin, end;  // `end` is not a part of it.
};
Share share_of(int64_t rows, int rank, int size);

// 4 to 6. Collectives
void tree_broadcast(Ranks& ranks, const Tensor& data, int root);
void ring_all_reduce(Ranks& ranks, const Tensor& data);
void halving_doubling_all_reduce(Ranks& ranks, const Tensor& data);

// 7. DDP
void synchronize_weights(Ranks& ranks, const std::vector<Tensor>& weights);
void average_gradients(Ranks& ranks, const std::vector<Tensor>& gradients, int64_t rows);

// 8. Buckets
void sum_in_buckets(Ranks& ranks, int count, const std::function<Tensor()>& next_gradient,
                    int64_t capacity);

// 9. An exact sum
void exact_sum(Ranks& ranks, const std::vector<Tensor>& parts, const std::vector<int>& owners,
               const Tensor& total);

// 10. Resuming
struct Training {
  Tensor weights, velocity;
  int64_t step = 0;  // How many are done.
};
Share rows_of_step(int64_t step, int64_t batch, int rank, int size);
void save(Ranks& ranks, const Training& training, const std::filesystem::path& file);
void resume(Ranks& ranks, Training& training, const std::filesystem::path& file);

}  // namespace course
