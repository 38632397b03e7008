#include "callback.h"
#include "sparsesync/group.h"

namespace sparsesync::python {
namespace {

// The methods are those of Exchange in torch/_group.py.
class PythonGroup final : public Group {
 public:
  explicit PythonGroup(nb::object exchange)
      : rank_(nb::cast<int>(exchange.attr("rank"))),
        size_(nb::cast<int>(exchange.attr("size"))),
        can_send_each_(nb::hasattr(exchange, "send_each")),
        exchange_(hold(std::move(exchange))) {}

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }

  std::vector<Buffer> all_gather(Buffer message, const Deadline& deadline) override {
    call_python([&] { exchange_->attr("send")(to_python(message)); });
    return receive_all(deadline);
  }

  std::vector<Buffer> all_to_all(std::vector<Buffer> messages, const Deadline& deadline) override {
    if (!can_send_each_) return Group::all_to_all(std::move(messages), deadline);
    call_python([&] {
      nb::list each;
      for (const Buffer& message : messages) each.append(to_python(message));
      exchange_->attr("send_each")(each);
    });
    return receive_all(deadline);
  }

 private:
  std::vector<Buffer> receive_all(const Deadline& deadline) {
    std::vector<Buffer> messages;
    const auto receive = [&] {
      for (const nb::handle one : exchange_->attr("receive")())
        messages.push_back(from_python(one));
    };
    for (call_python(receive); messages.empty(); call_python(receive)) {
      deadline.check("waiting for the other ranks");
    }
    return messages;
  }

  int rank_;
  int size_;
  bool can_send_each_;
  Held exchange_;
};

}  // namespace

void bind_groups(nb::module_& module) {
  nb::class_<Group>(module, "Group");  // NOLINT(bugprone-unused-raii): that registers it.
  module.def("open_group", [](nb::object exchange) -> std::shared_ptr<Group> {
    return std::make_shared<PythonGroup>(std::move(exchange));
  });
}

}  // namespace sparsesync::python
