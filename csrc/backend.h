// The instruction set that the ops use: the one thing that module.cpp and ops.cpp share.
#pragma once

#include <atomic>

#include "cpu/sweep.h"

namespace hx {

inline std::atomic<const cpu::InstructionSet*> chosen_instruction_set{
    cpu::supported_instruction_sets().front()};

}  // namespace hx
