#pragma once

// The whole core. With LibTorch, include <ckpt/torch.hpp> instead.
#include "ckpt/convert.hpp"
#include "ckpt/health.hpp"
#include "ckpt/manager.hpp"
#include "ckpt/store.hpp"
