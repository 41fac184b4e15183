#pragma once

#include "apps/data/text/tokenizer.h"
#include "lockstep/tensor/stored_array.h"

namespace lockstep::apps {

// The tokens of a text, mapped from a temporary file that is already unlinked. Ranks that ask
// at the same time share one such file, and the work of writing it.
StoredArray mapped_tokens(std::string_view text, const Tokenizer& tokenizer);

// The same for numbers, none negative, that `write` makes of the text in a way of its own, which
// `purpose` names.
StoredArray mapped_tokens(std::string_view text, const Tokenizer& tokenizer,
                          std::string_view purpose,
                          const std::function<void(const TokenSink&)>& write);

}  // namespace lockstep::apps
