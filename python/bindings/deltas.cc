#include "bindings.h"
#include "gil.h"
#include "sparsesync/delta.h"

namespace sparsesync::python {

void bind_deltas(nb::module_& module) {
  nb::enum_<Profile>(module, "Profile")
      .value("smallest", Profile::kSmallest)
      .value("sliceable", Profile::kSliceable);
  module.def("digest", [](Source& weights, std::optional<std::shared_ptr<Group>> group,
                          const std::optional<std::string>& dtype, int threads, Timeout timeout) {
    const DigestOptions options{threads, interruptible(timeout), std::move(group).value_or(nullptr),
                                dtype ? parse_dtype(*dtype) : std::nullopt};
    return without_gil([&] { return digest(weights, options); });
  });
  module.def("diff", [](Source& old_weights, Source& new_weights, Profile profile, int threads,
                        Timeout timeout) {
    const DiffOptions options{profile, threads, interruptible(timeout)};
    const Buffer delta = without_gil([&] { return diff(old_weights, new_weights, options); });
    return nb::bytes(delta.data(), delta.size());
  });
  module.def("apply", [](Target& weights, const nb::bytes& delta, int threads, Timeout timeout) {
    const ApplyOptions options{threads, interruptible(timeout)};
    const Bytes bytes(static_cast<const std::uint8_t*>(delta.data()), delta.size());
    without_gil([&] { sparsesync::apply(weights, bytes, options); });
  });
}

}  // namespace sparsesync::python
