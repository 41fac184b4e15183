// A Trainer's ordinary sum: micro-batches accumulate, and the last one's pass sends the buckets.
#include "lockstep/dist/ddp/buckets.h"
#include "lockstep/dist/trainer/gradient_sum.h"

namespace lockstep::dist::detail {
namespace {

class BucketSum final : public GradientSum, private Buckets {
 public:
  BucketSum(const Replicated& shared, const ProcessGroup& group) : Buckets(shared, group) {}
  GradientBuffer& total() override { return total_; }

  void sum(std::span<const nn::Batch> share, const LossFunction& forward) override {
    follow_model();
    forget_gradients();
    total_.clear_summary();
    for (const nn::Batch& batch : share) {
      const ptrdiff_t held = gradients_held();
      const Loss loss = forward(batch);
      LOCKSTEP_REQUIRE(
          gradients_held() == held,
          "Trainer: the loss function discarded the gradients of earlier micro-batches. "
          "It must not call zero_grad, or freeze parameters.");
      total_.check_loss(loss.mean, loss.weight);
      if (loss.weight > 0) total_.add_loss(loss.mean, loss.weight);
      run_pass(loss.mean,
               {.weight = loss.weight, .reduces = &batch == &share.back(), .is_exclusive = true});
    }
  }

 private:
  float pass_began(std::span<Node* const> leaves) override {
    LOCKSTEP_REQUIRE(
        pass_,
        "a backward pass reached the model of a Trainer ('{}') outside that Trainer's "
        "step. Its loss function must not call backward. Between its steps, freeze the "
        "model with requires_grad_(false) to let another loss pass through.",
        total_.parameters().front().name);
    return Buckets::pass_began(leaves);
  }

  // Before the sum, so that a NaN can be traced to its rank, and while the values are in cache.
  void inspect(std::span<const float> gradients) override {
    total_.own_check().add_squares(gradients.data(), std::ssize(gradients));
  }
};

}  // namespace

std::unique_ptr<GradientSum> make_bucket_sum(const Replicated& shared, const ProcessGroup& group) {
  return std::make_unique<BucketSum>(shared, group);
}

}  // namespace lockstep::dist::detail
