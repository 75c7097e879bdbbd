// Calls the `accumulate` op from Python without the dispatcher.
#pragma once

#include <pybind11/pybind11.h>

namespace hx {

// A function that takes the arguments of `op` by position. It leaves to `op` any call during which
// one of `observers` returns true, and any whose tensors are not all plain.
pybind11::object direct_accumulate(pybind11::object op, pybind11::tuple observers);

}  // namespace hx
