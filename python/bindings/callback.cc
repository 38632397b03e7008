#include "callback.h"

#include "base/fail.h"

namespace sparsesync::python {

Held hold(nb::object object) {
  return {new nb::object(std::move(object)), [](nb::object* held) {
            if (nb::is_alive()) with_gil([&] { delete held; });
          }};
}

void rethrow_for_library(nb::python_error& error) {
  if (!error.matches(PyExc_Exception)) throw std::move(error);  // Such as Ctrl-C.
  const std::string message = printable(nb::str(error.value()).c_str());
  const nb::module_ errors = nb::module_::import_("sparsesync._errors");
  if (error.matches(errors.attr("UnsupportedError"))) throw UnsupportedError(message);
  if (error.matches(errors.attr("Error"))) throw StoreError(message);
  if (error.matches(PyExc_ValueError)) throw std::invalid_argument(message);
  fail<StoreError>("{}: {}", nb::type_name(error.type()).c_str(), message);
}

Buffer from_python(nb::handle buffer) {
  Py_buffer view;
  if (PyObject_GetBuffer(buffer.ptr(), &view, PyBUF_SIMPLE) != 0) throw nb::python_error();
  const std::unique_ptr<Py_buffer, decltype(&PyBuffer_Release)> release(&view, PyBuffer_Release);
  const auto* first = static_cast<const std::uint8_t*>(view.buf);
  return {first, first + view.len};
}

}  // namespace sparsesync::python
