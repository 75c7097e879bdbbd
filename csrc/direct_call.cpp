// Boxing twelve arguments takes the dispatcher far longer than the kernel takes on a small tensor.
// Here tensors are read through DLPack's C exchange API, which is as stable as the LibTorch ABI.
#include "direct_call.h"

#include <ATen/dlpack.h>

#include <exception>
#include <optional>

#include "arguments.h"

namespace hx {
namespace {

namespace py = pybind11;

std::optional<DType> dtype_of(DLDataType type) {
  const auto is = [&](int code, int bits) { return type.code == code && type.bits == bits; };
  if (is(kDLFloat, 32)) return DType::Float;
  if (is(kDLInt, 64)) return DType::Long;
  if (is(kDLBfloat, 16)) return DType::BFloat16;
  if (is(kDLFloat, 16)) return DType::Half;
  if (is(kDLFloat, 64)) return DType::Double;
  if (is(kDLBool, 8)) return DType::Bool;
  return std::nullopt;
}

// Without the tuple that pybind11 makes for each call.
py::object call(py::handle function, py::handle argument = {}) {
  PyObject* const result =
      PyObject_Vectorcall(function.ptr(), &argument.ptr(), !!argument, nullptr);
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

struct DirectCall {
  py::object op;
  py::tuple observers;
  DLPackDLTensorFromPyObjectNoSync describe;
  py::object torch = py::module_::import("torch");
  py::object tensor_type = torch.attr("Tensor");
  py::object is_neg = tensor_type.attr("is_neg");
  py::object storage_offset = tensor_type.attr("storage_offset");
  py::object untyped_storage = tensor_type.attr("untyped_storage");
  py::object nbytes = torch.attr("UntypedStorage").attr("nbytes");

  // Enough for the library's own tensors. Each of these says whether it could fill `ref`.
  bool read(PyObject* tensor, TensorRef& ref) const {
    if (!py::type::handle_of(tensor).is(tensor_type)) return false;
    DLTensor found;
    if (describe(tensor, &found) != 0) {
      PyErr_Clear();
      return false;
    }
    const std::optional<DType> dtype = dtype_of(found.dtype);
    const bool on_cpu = found.device.device_type == kDLCPU;
    if (!dtype || !found.data || !found.strides) return false;
    ref = {{static_cast<char*>(found.data) + found.byte_offset, *dtype, found.ndim, found.shape,
            found.strides},
           on_cpu ? kCpu : found.device.device_id};
    return on_cpu || found.device.device_type == kDLCUDA;
  }

  bool read(PyObject* tensor, std::optional<TensorRef>& ref) const {
    return tensor == Py_None || read(tensor, ref.emplace());
  }

  // DLPack tells neither of a lazy negation nor of a storage that has been freed.
  bool read_input(PyObject* tensor, TensorRef& ref) const {
    if (!read(tensor, ref) || call(is_neg, tensor).ptr() != Py_False) return false;
    const auto needed = ref.storage_bytes_needed(call(storage_offset, tensor).cast<int64_t>());
    return needed <= call(nbytes, call(untyped_storage, tensor)).cast<int64_t>();
  }

  bool try_call(PyObject* const* given, Py_ssize_t count) const {
    for (const py::handle observer : observers) {
      if (PyObject_IsTrue(call(observer).ptr())) return false;
    }
    const auto tensor = [&](int place) { return place < count ? given[place] : Py_None; };
    const auto integer = [&](int place) {
      return place < count ? PyLong_AsLongLong(given[place]) : 0;
    };
    const auto real = [&](int place) { return place < count ? PyFloat_AsDouble(given[place]) : 0; };
    AccumulateArguments to;
    const bool plain = count >= 3 && count <= 12 && read_input(given[0], to.input) &&
                       read(given[1], to.record) && read(given[2], to.counters) &&
                       read(tensor(7), to.loss_scale) && read(tensor(8), to.mask) &&
                       read(tensor(9), to.channels) && read(tensor(11), to.workspace);
    if (!plain) return false;
    to.order = integer(3);
    to.bins = {integer(4), real(5), real(6)};
    to.channel_dim = integer(10);
    if (PyErr_Occurred()) throw py::error_already_set();
    const py::gil_scoped_release released;
    check_and_accumulate(to);
    return true;
  }
};

PyObject* accumulate(PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
  const auto& direct = *static_cast<DirectCall*>(PyCapsule_GetPointer(self, nullptr));
  try {
    if (direct.try_call(arguments, count)) Py_RETURN_NONE;
  } catch (py::error_already_set& error) {
    error.restore();
    return nullptr;
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
    return nullptr;
  }
  return PyObject_Vectorcall(direct.op.ptr(), arguments, count, nullptr);
}

}  // namespace

py::object direct_accumulate(py::object op, py::tuple observers) {
  const py::object tensor_type = py::module_::import("torch").attr("Tensor");
  const py::object capsule = py::getattr(tensor_type, "__dlpack_c_exchange_api__", py::none());
  if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) return op;
  const auto* api = capsule.cast<py::capsule>().get_pointer<DLPackExchangeAPI>();
  if (api->header.version.major != DLPACK_MAJOR_VERSION || !api->dltensor_from_py_object_no_sync) {
    return op;
  }
  static PyMethodDef method{"accumulate",
                            reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(accumulate)),
                            METH_FASTCALL, nullptr};
  const py::capsule self(new DirectCall{op, observers, api->dltensor_from_py_object_no_sync},
                         [](void* direct) { delete static_cast<DirectCall*>(direct); });
  return py::reinterpret_steal<py::object>(PyCFunction_New(&method, self.ptr()));
}

}  // namespace hx
