#include <system_error>

#include "bindings.h"
#include "sparsesync/error.h"

namespace sparsesync::python {
namespace {

// The translator that is registered last is asked first.
template <typename Kind>
void translate(const nb::module_& errors, const char* name) {
  nb::register_exception_translator(
      [](const std::exception_ptr& thrown, void* type) {
        try {
          std::rethrow_exception(thrown);
        } catch (const Kind& error) {
          PyErr_SetString(static_cast<PyObject*>(type), error.what());
        }
      },
      nb::object(errors.attr(name)).release().ptr());
}

}  // namespace

void bind_errors(nb::module_& /*module*/) {
  const nb::module_ errors = nb::module_::import_("sparsesync._errors");
  translate<std::system_error>(errors, "StoreError");  // Such as from std::filesystem.
  translate<Error>(errors, "Error");
  translate<CorruptError>(errors, "CorruptError");
  translate<MismatchError>(errors, "MismatchError");
  translate<ConflictError>(errors, "ConflictError");
  translate<NotFoundError>(errors, "NotFoundError");
  translate<StoreError>(errors, "StoreError");
  translate<TimeoutError>(errors, "TimeoutError");
  translate<UnsupportedError>(errors, "UnsupportedError");
}

}  // namespace sparsesync::python
