#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <initializer_list>
#include <string_view>

#include "lockstep/tensor/tensor.h"

// Predicates for EXPECT_TRUE that explain their failures.
namespace lockstep::test {

using Phrases = std::initializer_list<std::string_view>;

testing::AssertionResult contains(std::string_view text, Phrases phrases);
// `call` throws a lockstep::Error whose message holds every phrase.
testing::AssertionResult throws(const std::function<void()>& call, Phrases phrases);
// Equal shapes, and each element within tolerance * (1 + |expected|). NaN matches NaN.
testing::AssertionResult close(const Tensor& actual, const Tensor& expected,
                               double tolerance = 1e-5);
testing::AssertionResult same_bits(const Tensor& actual, const Tensor& expected);

}  // namespace lockstep::test
