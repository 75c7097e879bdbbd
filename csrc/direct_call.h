// Ways from Python to the body of the `accumulate` op, without the dispatcher. Each returns a
// function, which declines a call if its tensors are not all plain, or if one of `observers`
// returns true.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>

namespace hx {

// It takes the arguments of `op` by position, and passes them to `op` to decline.
pybind11::object direct_accumulate(pybind11::object op, pybind11::tuple observers);

// For a state on the CPU whose memory never moves. It takes an input and its order, and returns
// True, or passes them to `otherwise` to decline.
pybind11::object bound_accumulate(pybind11::object otherwise, pybind11::tuple observers,
                                  pybind11::object record, pybind11::object counters, int64_t bins,
                                  double low, double high);

// It takes an input on the CPU, the number of counters, and the op's bins, low and high. It returns
// a new record and its counters in one bytearray, or None to decline.
pybind11::object direct_summarise(pybind11::tuple observers);

}  // namespace hx
