#pragma once

#include "base/interrupt.hpp"
// Lets the Python extension tell the core which of its exceptions are interrupts.

#include "trainer/side_faults.hpp"
