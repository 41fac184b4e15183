#pragma once

#include "apps/models/trained.h"

namespace lockstep::apps {

// Prints the prompt, the model's continuation as it comes, and a newline.
void continue_text(TrainedModel& model, const PromptOptions& options);

}  // namespace lockstep::apps
