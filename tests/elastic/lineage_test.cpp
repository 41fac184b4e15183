#include "lockstep/dist/elastic/lineage.h"

#include <gtest/gtest.h>

namespace lockstep::test {
namespace {

using dist::detail::Generation;
using dist::detail::Ids;
using dist::detail::Lineage;

// A letter for each member.
Generation generation_of(int number, const std::string& letters) {
  Generation generation{number, letters};
  for (const char letter : letters) generation.members.push_back({{letter}});
  return generation;
}

bool may_go_on(const Lineage& lineage, const std::string& present, const std::string& dead = "") {
  const auto ids_of = [](const std::string& letters) {
    Ids ids;
    for (const char letter : letters) ids.insert(std::string{letter});
    return ids;
  };
  return lineage.lacks_majority_of(ids_of(present), ids_of(dead)) == nullptr;
}

TEST(Lineage, OfTwoEitherSurvivesAKillButOnlyTheFirstASilence) {
  const Lineage two{{generation_of(0, "ab")}};
  EXPECT_TRUE(may_go_on(two, "a", "b"));
  EXPECT_TRUE(may_go_on(two, "b", "a"));
  EXPECT_TRUE(may_go_on(two, "a"));
  EXPECT_FALSE(may_go_on(two, "b"));
}

TEST(Lineage, ExactlyOneSideOfAnySplitGoesOn) {
  const std::string all = "abcdef";
  const Lineage lineage{{generation_of(0, all)}};
  for (int code = 0; code < 729; ++code) {
    std::string sides[3];  // The third is dead.
    for (int i = 0, rest = code; i < 6; ++i, rest /= 3) sides[rest % 3] += all[i];
    if (sides[2] == all) continue;
    EXPECT_NE(may_go_on(lineage, sides[0], sides[2]), may_go_on(lineage, sides[1], sides[2]))
        << sides[0] << " | " << sides[1];
  }
}

// c may have deserted the proposal, and gone on with d and e.
TEST(Lineage, AMajorityOfAProposalAloneIsNotEnough) {
  Lineage lineage{{generation_of(0, "abcde")}};
  lineage.propose(generation_of(1, "abc"));
  EXPECT_FALSE(may_go_on(lineage, "ab"));
  EXPECT_FALSE(may_go_on(lineage, "cde"));
  EXPECT_TRUE(lineage.includes("e"));

  EXPECT_TRUE(lineage.merge({{generation_of(1, "abc")}}));
  EXPECT_TRUE(may_go_on(lineage, "ab"));
  EXPECT_FALSE(lineage.includes("e"));
  EXPECT_FALSE(lineage.merge({{generation_of(0, "abcde"), generation_of(1, "cde")}}));
}

}  // namespace
}  // namespace lockstep::test
