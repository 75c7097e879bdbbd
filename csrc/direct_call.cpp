// Boxing twelve arguments takes the dispatcher far longer than the kernel takes on a small tensor.
// Here tensors are read through DLPack's C exchange API, which is as stable as the LibTorch ABI.
#include "direct_call.h"

#include <ATen/dlpack.h>

#include <cstring>
#include <exception>
#include <optional>

#include "arguments.h"
#include "core/binning.h"
#include "core/moments.h"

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

py::object owned(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// Without the tuple that pybind11 makes for each call.
py::object call(py::handle function, py::handle argument = {}) {
  return owned(PyObject_Vectorcall(function.ptr(), &argument.ptr(), !!argument, nullptr));
}

// Null where torch has none.
DLPackDLTensorFromPyObjectNoSync describer_of(py::handle tensor_type) {
  const py::object capsule = py::getattr(tensor_type, "__dlpack_c_exchange_api__", py::none());
  if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) return nullptr;
  const auto* api = capsule.cast<py::capsule>().get_pointer<DLPackExchangeAPI>();
  const bool known = api->header.version.major == DLPACK_MAJOR_VERSION;
  return known ? api->dltensor_from_py_object_no_sync : nullptr;
}

struct TensorReader {
  py::tuple observers;
  py::object torch = py::module_::import("torch");
  py::object tensor_type = torch.attr("Tensor");
  py::object is_neg = tensor_type.attr("is_neg");
  py::object storage_offset = tensor_type.attr("storage_offset");
  py::object untyped_storage = tensor_type.attr("untyped_storage");
  py::object nbytes = torch.attr("UntypedStorage").attr("nbytes");
  DLPackDLTensorFromPyObjectNoSync describe = describer_of(tensor_type);

  // Enough for the library's own tensors. Each of these says whether it could fill `ref`.
  bool read(PyObject* tensor, TensorRef& ref) const {
    if (!describe || !py::type::handle_of(tensor).is(tensor_type)) return false;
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
    for (const py::handle observer : observers) {
      if (PyObject_IsTrue(call(observer).ptr())) return false;
    }
    if (!read(tensor, ref) || call(is_neg, tensor).ptr() != Py_False) return false;
    const auto needed = ref.storage_bytes_needed(call(storage_offset, tensor).cast<int64_t>());
    return needed <= call(nbytes, call(untyped_storage, tensor)).cast<int64_t>();
  }
};

// By position. Those that were left out are None or 0.
struct Given {
  PyObject* const* values;
  Py_ssize_t count;

  PyObject* object(int place) const { return place < count ? values[place] : Py_None; }
  int64_t integer(int place) const {
    return place < count ? checked(PyLong_AsLongLong(values[place])) : 0;
  }
  double real(int place) const {
    return place < count ? checked(PyFloat_AsDouble(values[place])) : 0;
  }
  BinsArgument bins(int first) const { return {integer(first), real(first + 1), real(first + 2)}; }

  py::object pass_to(py::handle function) const {
    return owned(PyObject_Vectorcall(function.ptr(), values, count, nullptr));
  }

 private:
  template <class T>
  static T checked(T value) {
    if (value == -1 && PyErr_Occurred()) throw py::error_already_set();
    return value;
  }
};

// A Python function that runs `body(given)`, without the cost of pybind11's overload resolution.
template <class Body>
py::object function_of(const char* name, Body body) {
  const auto run = +[](PyObject* self, PyObject* const* values, Py_ssize_t count) -> PyObject* {
    try {
      const Body& body = *static_cast<Body*>(PyCapsule_GetPointer(self, nullptr));
      return body(Given{values, count}).release().ptr();
    } catch (py::error_already_set& error) {
      error.restore();
    } catch (const std::exception& error) {
      PyErr_SetString(PyExc_RuntimeError, error.what());
    }
    return nullptr;
  };
  static PyMethodDef method{name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(run)),
                            METH_FASTCALL, nullptr};
  const py::capsule self(new Body(std::move(body)),
                         [](void* held) { delete static_cast<Body*>(held); });
  return owned(PyCFunction_New(&method, self.ptr()));
}

void accumulate(const AccumulateArguments& arguments) {
  // Fewer are done before another thread could have taken the GIL.
  constexpr int64_t kMinElementsWithoutGil = 4096;
  std::optional<py::gil_scoped_release> released;
  if (arguments.input.device != kCpu || arguments.input.numel() >= kMinElementsWithoutGil) {
    released.emplace();
  }
  check_and_accumulate(arguments);
}

}  // namespace

py::object direct_accumulate(py::object op, py::tuple observers) {
  return function_of("accumulate", [op, reader = TensorReader{observers}](Given given) {
    AccumulateArguments to;
    const auto read = [&](int place, auto& ref) { return reader.read(given.object(place), ref); };
    const bool plain = given.count >= 3 && given.count <= 12 &&
                       reader.read_input(given.object(0), to.input) && read(1, to.record) &&
                       read(2, to.counters) && read(7, to.loss_scale) && read(8, to.mask) &&
                       read(9, to.channels) && read(11, to.workspace);
    if (!plain) return given.pass_to(op);
    to.order = given.integer(3);
    to.bins = given.bins(4);
    to.channel_dim = given.integer(10);
    accumulate(to);
    return py::object(py::none());
  });
}

py::object bound_accumulate(py::object otherwise, py::tuple observers, py::object record,
                            py::object counters, int64_t bins, double low, double high) {
  const TensorReader reader{observers};
  TensorRef words;
  std::optional<TensorRef> counts;
  if (!reader.read(record.ptr(), words) || !reader.read(counters.ptr(), counts)) return otherwise;
  return function_of("try_accumulate", [=, owners = std::pair(record, counters)](Given given) {
    AccumulateArguments to{{}, words, counts, given.integer(1), {bins, low, high}, {}, {},
                           {}, 0,     {}};
    const bool plain = reader.read_input(given.object(0), to.input) && to.input.device == kCpu;
    if (!plain) return given.pass_to(otherwise);
    accumulate(to);
    return py::object(py::bool_(true));
  });
}

py::object direct_summarise(py::tuple observers) {
  return function_of("summarise", [reader = TensorReader{observers}](Given given) -> py::object {
    AccumulateArguments to{};
    if (!reader.read_input(given.object(0), to.input) || to.input.device != kCpu) return py::none();
    const int64_t record_words = sizeof(Moments) / sizeof(int64_t), stride = 1;
    const int64_t counters = clamped<int64_t>(given.integer(1), 0, kMaxLinearBins + 2);
    const size_t bytes = (record_words + counters) * sizeof(int64_t);
    const py::object memory = owned(PyByteArray_FromStringAndSize(nullptr, bytes));
    auto* words = static_cast<int64_t*>(std::memset(PyByteArray_AsString(memory.ptr()), 0, bytes));
    to.record = {{words, DType::Long, 1, &record_words, &stride}, kCpu};
    if (counters) to.counters = {{words + record_words, DType::Long, 1, &counters, &stride}, kCpu};
    to.bins = given.bins(2);
    accumulate(to);
    return memory;
  });
}

}  // namespace hx
