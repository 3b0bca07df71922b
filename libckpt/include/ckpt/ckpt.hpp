#pragma once

// This header declares the whole API of the core library. With LibTorch, include <ckpt/torch.hpp> instead.
#include "ckpt/convert.hpp"
#include "ckpt/health.hpp"
#include "ckpt/manager.hpp"
#include "ckpt/store.hpp"
