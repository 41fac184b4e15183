#pragma once

// The readers and models of the `lockstep` command, for programs that link lockstep::apps. These
// headers, and those that they include, are the installed ones.

#include "apps/data/arrays.h"
#include "apps/data/encoding.h"
#include "apps/data/holdout.h"
#include "apps/data/pictures/dataset.h"
#include "apps/data/source.h"
#include "apps/data/table/encode.h"
#include "apps/data/text/json_lines.h"
#include "apps/data/text/text_data.h"
#include "apps/data/text/tokenizer_files.h"
#include "apps/models/cnn.h"
#include "apps/models/gpt/model.h"
#include "apps/models/language/folder.h"
#include "apps/models/language/sampling.h"
#include "apps/models/language/weights.h"
#include "apps/models/llama/model.h"
#include "apps/models/mlp.h"
#include "apps/models/resnet/model.h"
#include "apps/models/resnet/weights.h"
#include "apps/models/task.h"
#include "apps/models/toy.h"
#include "apps/models/trained.h"
