#pragma once

// All of Lockstep's public interface.
#include "lockstep/autograd/autograd.h"
#include "lockstep/autograd/graphviz.h"
#include "lockstep/autograd/ops.h"
#include "lockstep/dist/launch.h"
#include "lockstep/dist/process_group.h"
#include "lockstep/kernels/gpu.h"
#include "lockstep/kernels/log.h"
#include "lockstep/nn/data/idx.h"
#include "lockstep/nn/data/loader.h"
#include "lockstep/nn/dropout.h"
#include "lockstep/nn/layers.h"
#include "lockstep/nn/optim.h"
#include "lockstep/tensor/memory.h"
#include "lockstep/tensor/npy.h"
#include "lockstep/tensor/random.h"
#include "lockstep/tensor/safetensors.h"
